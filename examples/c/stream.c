// Describes an LSTM's state dict, runs it on a whole signal, and then streams that signal a frame at a time.
// docs/c.md says how to build it. Usage: stream STATE_DICT

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "wavefold.h"

enum { FRAMES = 50 };

static void check(WavefoldStatus status) {
    if (status != WAVEFOLD_STATUS_OK) {
        fprintf(stderr, "error: %s\n", wavefold_last_error());
        exit(EXIT_FAILURE);
    }
}

static void describe(const WavefoldPort *port) {
    printf("%s [", port->name);
    for (size_t axis = 0; axis < port->rank; axis++) {
        const WavefoldDimension *dimension = &port->dimensions[axis];
        printf("%s", axis > 0 ? ", " : "");
        if (dimension->name != NULL) {
            printf("%s", dimension->name);
        } else {
            printf("%zu", dimension->length);
        }
    }
    printf("]%s\n", port->is_optional ? " (optional)" : "");
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s STATE_DICT\n", argv[0]);
        return EXIT_FAILURE;
    }
    WavefoldOptions options = {.order = WAVEFOLD_ORDER_LENGTH_FIRST};
    WavefoldModel *model;
    check(wavefold_model_open(argv[1], &options, &model));

    const WavefoldPort *inputs;
    size_t input_count;
    check(wavefold_model_inputs(model, &inputs, &input_count));
    for (size_t at = 0; at < input_count; at++) {
        describe(&inputs[at]);
    }

    size_t width = inputs[0].dimensions[2].length;
    float *signal = malloc(FRAMES * width * sizeof(float));
    for (size_t at = 0; at < FRAMES * width; at++) {
        signal[at] = sinf(0.1f * at);
    }

    // One call for the whole signal. The state is left out, so it starts as zeros.
    size_t shape[] = {FRAMES, 1, width};
    WavefoldTensor input = {"input", WAVEFOLD_DTYPE_F32, 3, shape, signal}, whole;
    WavefoldOutputs *outputs;
    check(wavefold_model_run(model, &input, 1, &outputs));
    check(wavefold_outputs_get(outputs, "output", &whole));

    // A stream takes one frame in each step, and carries the state to the next.
    shape[0] = 1;
    WavefoldCarry carries[] = {{"h_0", "h_n"}, {"c_0", "c_n"}};
    WavefoldStream *stream;
    size_t count;
    check(wavefold_stream_new(model, &input, 1, carries, 2, &stream));
    check(wavefold_stream_count(stream, "output", &count));
    float *result = malloc(count * sizeof(float));

    // Nothing in this loop allocates or locks, so it could run on an audio thread.
    size_t differences = 0;
    for (size_t frame = 0; frame < FRAMES; frame++) {
        check(wavefold_stream_write(stream, "input", WAVEFOLD_DTYPE_F32, &signal[frame * width], width));
        check(wavefold_stream_step(stream));
        check(wavefold_stream_read(stream, "output", WAVEFOLD_DTYPE_F32, result, count));
        const float *expected = (const float *)whole.data + frame * count;
        for (size_t at = 0; at < count; at++) {
            differences += !(fabsf(result[at] - expected[at]) < 1e-5f);
        }
    }
    printf("%zu of %zu streamed numbers differ from the whole call's\n", differences, FRAMES * count);

    free(result);
    free(signal);
    wavefold_stream_free(stream);
    wavefold_outputs_free(outputs);
    wavefold_model_free(model);
    return differences == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
