/* The model "{{ name }}", compiled by Fusile. Link with its library, and give {{ name }}_open the path of {{ name }}.weights.
 *
{% for role, ports in (("Inputs", inputs), ("Outputs", outputs)) %}
 * {{ role }}, in this order:
{% for port in ports %}
 *   [{{ loop.index0 }}] {{ port.name | comment }}: {{ port.shape.as_standard() | comment }} (type {{ port.shape | type_number }})
{% endfor %}
 *
{% endfor %}
 * The processor needs: {{ needs | join(" ") or "nothing special" }}.
 */
#ifndef FUSILE_MODEL_{{ name }}_H
#define FUSILE_MODEL_{{ name }}_H

#include <stdint.h>

#ifndef FUSILE_TENSOR
#define FUSILE_TENSOR
/* Dense, with the last axis along memory. The type is ONNX's number for it. */
typedef struct { void *data; int32_t type; int32_t rank; int64_t dims[{{ max_rank }}]; } fusile_tensor;
#endif

#ifndef FUSILE_PUBLIC
#define FUSILE_PUBLIC
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { {{ name | upper }}_INPUTS = {{ inputs | length }}, {{ name | upper }}_OUTPUTS = {{ outputs | length }} };

typedef struct {{ name }} {{ name }};

/* These two return a status, which is 0 for success. With 0 threads, a call uses all cores. */
FUSILE_PUBLIC int {{ name }}_open(const char *weights, int threads, {{ name }} **model);

/* Reads the inputs, and fills the outputs in. Any number of threads may call it at once. */
FUSILE_PUBLIC int {{ name }}_run({{ name }} *model, const fusile_tensor *inputs, fusile_tensor *outputs);

/* Once for each output of a call that has succeeded. Outputs may outlive their model. */
FUSILE_PUBLIC void {{ name }}_release(fusile_tensor *output);

/* After the last call has returned. */
FUSILE_PUBLIC void {{ name }}_close({{ name }} *model);

/* What a status means. The text lasts as long as the library is loaded. */
FUSILE_PUBLIC const char *{{ name }}_error(int status);

#ifdef __cplusplus
}
#endif

#endif
