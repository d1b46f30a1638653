/* All that library.c knows of one model. */
#define PUBLIC(function) {{ name }}_##function
#define MODEL struct {{ name }}

enum {
{% for word in ("STEP", "RESUME", "DEADLINE", "TABLE", "POOL", "SEATS", "THREADS", "WORKERS", "ROOM", "TAKEN", "LINE", "ADDRESS", "CAPACITY", "ALLOCATION") %}
    F_{{ word }} = {{ frame[word] }},
{% endfor %}
{% for each in frame.Status %}
    RUN_{{ each.name }} = {{ each.value }},
{% endfor %}
    FRAME_WORDS = {{ image.frame | length }},
    REGION_COUNT = {{ schedule.regions }},
    MAX_WORKERS = {{ pool.MAX_WORKERS }},
    DESK_WORDS = {{ pool.DESK_WORDS }},
    INPUT_COUNT = {{ inputs | length }},
    OUTPUT_COUNT = {{ outputs | length }},
    MAGIC_BYTES = {{ magic | length }},

    NULL_ARGUMENT = {{ status("An argument is a null pointer.") }},
    BAD_THREADS = {{ status("The number of threads is negative.") }},
    NO_MEMORY = {{ status("There is not enough memory.") }},
    TOO_LARGE = {{ status("A size is too large for any memory.") }},
    UNREADABLE = {{ status("Cannot open the file of weights.") }},
    NOT_WEIGHTS = {{ status("The file is not one of Fusile's files of weights.") }},
    FOREIGN_WEIGHTS = {{ status("The weights belong to another library. Export both again, and keep them together.") }},
    SHORT_WEIGHTS = {{ status("The file of weights is cut short. Copy it again.") }},
    LONG_WEIGHTS = {{ status("The file of weights is longer than it was written. Copy it again.") }},
};

static const char WEIGHTS_HEADER[] = {{ weights.header | string }};
static const uint64_t WEIGHTS_BYTES = {{ weights.size }};

int64_t {{ image.run }}(int64_t *frame), {{ image.free }}(int64_t *frame, int64_t regions);
int64_t {{ workers[0] }}(int64_t *desk), {{ workers[1] }}(int64_t *pool, int64_t workers);
#define run_schedule {{ image.run }}
#define free_blocks {{ image.free }}
#define serve {{ workers[0] }}
#define dismiss_workers {{ workers[1] }}

{% for kernel in image.kernels %}
void {{ kernel }}(void);
{% endfor %}

/* A list that could be empty ends with zeros. */
static const struct { int32_t slot; void (*code)(void); } KERNELS[] = {
{% for kernel, slot in image.kernels.items() %}
    { {{ slot }}, {{ kernel }} },
{% endfor %}
    {0},
};

static const struct { int32_t word; uint64_t offset; } LITERALS[] = {
{% for _, region in schedule.literals %}
    { {{ frame.region_word(region) }}, {{ weights.offsets[loop.index0] }} },
{% endfor %}
    {0},
};

static const struct { int32_t slot; int64_t value; } CONSTANTS[] = {
{% for value in image.frame.tolist() %}
{% if value %}
    { {{ loop.index0 }}, (int64_t){{ value % 2 ** 64 }}u },
{% endif %}
{% endfor %}
    {0},
};

static const int64_t LAUNCHES[] = { {% for word in image.table.tolist() %}{{ word }}, {% endfor %}0 };
static const int32_t FAILURES[] = { {% for number in failures %}{{ number }}, {% endfor %}0 };

/* The statuses are for a wrong type, a wrong rank, and missing data. */
typedef struct { int32_t type, rank, word, slots[{{ max_rank }}], statuses[3]; } port;
{% for list, ports in (("INPUT_PORTS", inputs), ("OUTPUT_PORTS", outputs)) %}
static const port {{ list }}[] = {
{% for label, shape, region, sizes in ports %}
    {
        {{ shape | type_number }}, {{ shape.rank }}, {{ frame.region_word(region) }},
        { {% for size in sizes %}{{ image.symbols[size.name] }}, {% else %}0{% endfor %} },
{% if ports is sameas inputs %}
{% set subject = "Input %r is %s: " % (label, shape) %}
        {
            {{ status(subject ~ "its type must be %d, for %s." % (shape | type_number, shape.dtype)) }},
            {{ status(subject ~ "its rank must be %d." % shape.rank) }},
            {{ status(subject ~ "its data is a null pointer.") }},
        },
{% endif %}
    },
{% endfor %}
    {0},
};
{% endfor %}

static int check_processor(void) {
{% for feature, test in tests.items() %}
    if (!({{ test }})) return {{ status("This processor lacks %s. Export the model again, for an older one." % feature) }};
{% endfor %}
    return 0;
}

static const char *const MESSAGES[] = {
{% for message in status.messages %}
    {{ message | string }},
{% endfor %}
};
