/* Classifies photographs with an exported model that takes float32 [batch, 3, 224, 224], and gives a score for each class.
 *
 *     fusile export mobilenet_v2.onnx -o build/net
 *     cc examples/classify.c -Ibuild -Lbuild -lnet -Wl,-rpath,'$ORIGIN' -o build/classify
 *     build/classify build/net.weights photo.ppm ...
 */

#include <stdio.h>
#include <stdlib.h>

#include "net.h"

enum { SIDE = 224, SHOWN = 3 };

/* ImageNet's, as most such models expect. */
static const float MEAN[] = {0.485f, 0.456f, 0.406f}, DEVIATION[] = {0.229f, 0.224f, 0.225f};

/* A binary PPM, stretched to the model's size by taking the nearest pixel. */
static int read_photograph(const char *path, float image[3][SIDE][SIDE]) {
    FILE *file = fopen(path, "rb");
    unsigned char *pixels = NULL;
    size_t width = 0, height = 0;
    int whole = file && fscanf(file, "P6 %5zu %5zu 255%*c", &width, &height) == 2 && width && height &&
                (pixels = malloc(3 * width * height)) && fread(pixels, 3 * width, height, file) == height;
    for (size_t colour = 0; whole && colour < 3; colour++)
        for (size_t y = 0; y < SIDE; y++)
            for (size_t x = 0; x < SIDE; x++) {
                float level = pixels[3 * (y * height / SIDE * width + x * width / SIDE) + colour] / 255.0f;
                image[colour][y][x] = (level - MEAN[colour]) / DEVIATION[colour];
            }
    free(pixels);
    if (file) fclose(file);
    return whole;
}

static void print_best(const char *path, float *scores, int64_t classes) {
    printf("%s:", path);
    for (int shown = 0; shown < SHOWN && shown < classes; shown++) {
        int best = 0;
        for (int at = 1; at < classes; at++)
            if (scores[at] > scores[best]) best = at;
        printf(" class %d (%.3f)", best, scores[best]);
        scores[best] = -1e30f;
    }
    printf("\n");
}

int main(int count, char **arguments) {
    static float image[3][SIDE][SIDE];
    if (count < 3) {
        fprintf(stderr, "usage: %s WEIGHTS PHOTOGRAPH.ppm ...\n", arguments[0]);
        return 2;
    }
    net *model;
    int status = net_open(arguments[1], 0, &model), unread = 0;
    for (int at = 2; at < count && !status; at++) {
        fusile_tensor input = {image, 1, 4, {1, 3, SIDE, SIDE}}, scores;
        if (!read_photograph(arguments[at], image)) {
            fprintf(stderr, "%s is not a binary PPM file with 255 levels.\n", arguments[at]);
            unread = 1;
        } else if (!(status = net_run(model, &input, &scores))) {
            print_best(arguments[at], scores.data, scores.dims[scores.rank - 1]);
            net_release(&scores);
        }
    }
    if (status) fprintf(stderr, "%s\n", net_error(status));
    net_close(model);
    return status || unread;
}
