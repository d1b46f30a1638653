/* runner LIBRARY WEIGHTS INPUTS OUTPUTS SECONDS THREADS CALLERS < inputs > outputs
 *
 * Calls a library named "net" from CALLERS threads for at least SECONDS. A tensor in a stream is its struct, its size in
 * bytes, and its data. The outputs are followed by two doubles: the seconds to the first result, and those of a call. */

#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct { void *data; int32_t type; int32_t rank; int64_t dims[8]; } tensor;
enum { MOST_TENSORS = 128, MOST_CALLS = 1 << 16, MOST_CALLERS = 16 };

static int (*net_open)(const char *, int, void **), (*net_run)(void *, const tensor *, tensor *);
static void (*net_release)(tensor *), (*net_close)(void *);
static const char *(*net_error)(int);

static void *model;
static tensor inputs[MOST_TENSORS], first[MOST_TENSORS];
static int output_count;
static double seconds;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void check(int status) {
    if (status) fail(net_error(status));
}

static int64_t bytes_of(const tensor *x) {
    static const int widths[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
    int64_t bytes = widths[x->type];
    for (int axis = 0; axis < x->rank; axis++) bytes *= x->dims[axis];
    return bytes;
}

static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

/* Leaves the median time. The last results must be the first call's, bit for bit. */
static void *call_repeatedly(void *median) {
    double *times = malloc(MOST_CALLS * sizeof *times), end = now() + seconds;
    tensor outputs[MOST_TENSORS];
    int calls = 0;
    for (int last = 0; !last; calls++) {
        double began = now();
        check(net_run(model, inputs, outputs));
        last = began > end || calls + 1 == MOST_CALLS;
        for (int at = 0; at < output_count; at++) {
            if (last && memcmp(outputs[at].data, first[at].data, bytes_of(first + at))) fail("Calls differ.");
            net_release(outputs + at);
        }
        times[calls] = now() - began;
    }
    qsort(times, calls, sizeof *times, by_value);
    *(double *)median = times[calls / 2];
    free(times);
    return NULL;
}

int main(int count, char **words) {
    if (count != 8) fail("See the top of runner.c for the arguments.");
    int input_count = atoi(words[3]), callers = atoi(words[7]);
    output_count = atoi(words[4]), seconds = atof(words[5]);
    for (int at = 0; at < input_count; at++) {
        int64_t bytes;
        if (!fread(inputs + at, sizeof *inputs, 1, stdin) || !fread(&bytes, sizeof bytes, 1, stdin)) fail("No input.");
        if (fread(inputs[at].data = malloc(bytes), 1, bytes, stdin) != (size_t)bytes) fail("An input is short.");
    }
    double began = now(), times[1 + MOST_CALLERS] = {0};
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) fail(dlerror());
    net_open = dlsym(library, "net_open"), net_run = dlsym(library, "net_run"), net_error = dlsym(library, "net_error");
    net_release = dlsym(library, "net_release"), net_close = dlsym(library, "net_close");
    check(net_open(words[2], atoi(words[6]), &model));
    check(net_run(model, inputs, first));
    times[0] = now() - began;
    pthread_t others[MOST_CALLERS];
    for (int at = 1; at < callers; at++) pthread_create(others + at, NULL, call_repeatedly, times + 1 + at);
    if (callers) call_repeatedly(times + 1);
    for (int at = 1; at < callers; at++) pthread_join(others[at], NULL);
    net_close(model);
    for (int at = 0; at < output_count; at++) {
        int64_t bytes = bytes_of(first + at);
        fwrite(first + at, sizeof *first, 1, stdout);
        fwrite(&bytes, sizeof bytes, 1, stdout);
        fwrite(first[at].data, 1, bytes, stdout);
        net_release(first + at);
    }
    fwrite(times, sizeof *times, 2, stdout);
    return dlclose(library);
}
