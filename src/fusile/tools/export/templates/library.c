/* The public functions of an exported model. They do what Python does for an engine: bind a call to a frame. */

#define _GNU_SOURCE
#ifdef _WIN32
#define FUSILE_PUBLIC __declspec(dllexport)
#else
#define FUSILE_PUBLIC __attribute__((visibility("default")))
#endif

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"
#include "public.h"
#include "model.h"

#define COUNT(list) (sizeof(list) / sizeof *(list))

enum { MOST_CHURN = 31 << 20 };

/* The memory of one call at a time, kept for the next. */
typedef struct workspace {
    struct workspace *next;
    int64_t *frame;
    size_t churn; /* the most that a call's outputs have taken */
} workspace;

MODEL {
    mapping weights;
    int64_t threads, workers, process, *pool;
    lock turn;
    workspace *idle;
};

/* Zeros: `head` bytes, and then `words` that begin a line. */
static void *allocate_with_lines(size_t head, size_t words, int64_t **lines) {
    size_t line = F_LINE * sizeof(int64_t);
    char *memory = calloc(head + line + words * sizeof(int64_t), 1);
    if (memory) *lines = (int64_t *)(((uintptr_t)memory + head + line - 1) / line * line);
    return memory;
}

static int check_weights(mapping file) {
    size_t header = sizeof WEIGHTS_HEADER - 1, present = file.size < header ? file.size : header;
    if (!file.start) return file.size ? NO_MEMORY : SHORT_WEIGHTS;
    if (memcmp(file.start, WEIGHTS_HEADER, present < MAGIC_BYTES ? present : MAGIC_BYTES)) return NOT_WEIGHTS;
    if (memcmp(file.start, WEIGHTS_HEADER, present)) return FOREIGN_WEIGHTS;
    return file.size < WEIGHTS_BYTES ? SHORT_WEIGHTS : file.size > WEIGHTS_BYTES ? LONG_WEIGHTS : 0;
}

int PUBLIC(open)(const char *weights, int threads, MODEL **opened) {
    if (opened) *opened = NULL;
    if (!weights || !opened) return NULL_ARGUMENT;
    if (threads < 0) return BAD_THREADS;
    int status = check_processor();
    if (status) return status;
    mapping file;
    if (!map_file(weights, &file)) return UNREADABLE;
    int64_t *pool, cores = count_cores();
    cores = cores < 1 ? 1 : cores > MAX_WORKERS ? MAX_WORKERS : cores;
    status = check_weights(file);
    MODEL *self = status ? NULL : allocate_with_lines(sizeof *self, F_LINE + cores * DESK_WORDS, &pool);
    if (!self) {
        unmap_file(file);
        return status ? status : NO_MEMORY;
    }
    *self = (MODEL){file, threads && threads < cores ? threads : cores, cores - 1, process_number(), pool};
    pool[0] = (intptr_t)serve;
    make_lock(&self->turn);
    *opened = self;
    return 0;
}

static workspace *make_workspace(const MODEL *self) {
    int64_t *frame, seats = (FRAME_WORDS + F_LINE - 1) / F_LINE * F_LINE;
    workspace *made = allocate_with_lines(sizeof *made, seats + self->threads * F_LINE, &frame);
    if (!made) return NULL;
    made->frame = frame;
    for (size_t at = 0; CONSTANTS[at].slot; at++) frame[CONSTANTS[at].slot] = CONSTANTS[at].value;
    for (size_t at = 0; KERNELS[at].slot; at++) frame[KERNELS[at].slot] = (intptr_t)KERNELS[at].code;
    for (size_t at = 0; LITERALS[at].word; at++)
        frame[LITERALS[at].word] = (intptr_t)(self->weights.start + LITERALS[at].offset);
    frame[F_TABLE] = (intptr_t)LAUNCHES;
    frame[F_POOL] = (intptr_t)self->pool;
    frame[F_SEATS] = (intptr_t)(frame + seats);
    frame[F_THREADS] = self->threads;
    frame[F_WORKERS] = self->workers;
    frame[F_ROOM] = memory_size();
    return made;
}

/* The schedule checks the sizes. */
static int bind_input(const port *wanted, const fusile_tensor *given, int64_t *frame) {
    if (given->type != wanted->type) return wanted->statuses[0];
    if (given->rank != wanted->rank) return wanted->statuses[1];
    int empty = 0;
    for (int axis = 0; axis < wanted->rank; axis++) {
        frame[wanted->slots[axis]] = given->dims[axis];
        empty |= given->dims[axis] <= 0;
    }
    frame[wanted->word] = (intptr_t)given->data;
    return given->data || empty ? 0 : wanted->statuses[2];
}

static int run_to_the_end(int64_t *frame) {
    int64_t status;
    do status = run_schedule(frame);
    while (status == RUN_PAUSED);
    frame[F_RESUME] = frame[F_DEADLINE] = 0;
    if (status == RUN_DONE) return 0;
    return status == RUN_FAILED ? FAILURES[frame[F_STEP]] : status == RUN_TOO_LARGE ? TOO_LARGE : NO_MEMORY;
}

/* The caller takes over the result's block, and the word before its data says what to free. Returns its capacity. */
static size_t hand_over(const port *result, int64_t *frame, fusile_tensor *output) {
    int64_t *block = frame + result->word, capacity = block[F_CAPACITY];
    *output = (fusile_tensor){(void *)(intptr_t)block[F_ADDRESS], result->type, result->rank};
    for (int axis = 0; axis < result->rank; axis++) output->dims[axis] = frame[result->slots[axis]];
    ((int64_t *)output->data)[-1] = block[F_ALLOCATION];
    frame[F_TAKEN] -= capacity - capacity / 3;
    block[F_ADDRESS] = block[F_CAPACITY] = block[F_ALLOCATION] = 0;
    return capacity;
}

/* glibc would return each call's outputs to the system, and every page would fault again. It stops doing so for amounts
 * up to the largest block that has been freed; see mallopt(3). */
static void expect_churn(workspace *own, size_t bytes) {
    if (bytes <= own->churn) return;
    own->churn = 2 * bytes;
    void *volatile untouched = malloc(own->churn < MOST_CHURN ? own->churn : MOST_CHURN);
    free(untouched);
}

int PUBLIC(run)(MODEL *self, const fusile_tensor *inputs, fusile_tensor *outputs) {
    if (outputs) memset(outputs, 0, OUTPUT_COUNT * sizeof *outputs);
    if (!self || (!inputs && INPUT_COUNT) || !outputs) return NULL_ARGUMENT;
    take_lock(&self->turn);
    workspace *own = self->idle;
    if (own) self->idle = own->next;
    drop_lock(&self->turn);
    if (!own && !(own = make_workspace(self))) return NO_MEMORY;
    int status = 0;
    for (int at = 0; at < INPUT_COUNT && !status; at++) status = bind_input(INPUT_PORTS + at, inputs + at, own->frame);
    if (!status && !(status = run_to_the_end(own->frame))) {
        size_t bytes = 0;
        for (int at = 0; at < OUTPUT_COUNT; at++) bytes += hand_over(OUTPUT_PORTS + at, own->frame, outputs + at);
        expect_churn(own, bytes);
    }
    take_lock(&self->turn);
    own->next = self->idle;
    self->idle = own;
    drop_lock(&self->turn);
    return status;
}

void PUBLIC(release)(fusile_tensor *output) {
    if (!output || !output->data) return;
    free((void *)(intptr_t)((int64_t *)output->data)[-1]);
    output->data = NULL;
}

void PUBLIC(close)(MODEL *self) {
    if (!self) return;
    if (self->process == process_number()) dismiss_workers(self->pool, self->workers); /* a fork has none */
    for (workspace *own = self->idle, *next; own; own = next) {
        next = own->next;
        free_blocks(own->frame, REGION_COUNT);
        free(own);
    }
    unmap_file(self->weights);
    free(self);
}

const char *PUBLIC(error)(int status) {
    return status >= 0 && (size_t)status < COUNT(MESSAGES) ? MESSAGES[status] : "This library has no such status.";
}
