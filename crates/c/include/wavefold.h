// wavefold's C interface. docs/c.md is its manual.
//
// A pointer must be valid for what its function says, and may be NULL only where it says so or its count is 0.
// Text is UTF-8 and ends in a zero byte. No function keeps a pointer that it was given.

#ifndef WAVEFOLD_H
#define WAVEFOLD_H

// Generated from crates/c/src. To regenerate it: UPDATE_HEADER=1 cargo test -p wavefold-c --test header

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a function ended. After anything but `WAVEFOLD_STATUS_OK`, `wavefold_last_error` says why.
typedef enum WavefoldStatus {
  // It worked.
  WAVEFOLD_STATUS_OK = 0,
  // A pointer, a name or an option makes no sense.
  WAVEFOLD_STATUS_ARGUMENT = 1,
  // The tensors are not those that the model takes, or hold an index that is out of range.
  WAVEFOLD_STATUS_INPUT = 2,
  // The model's file cannot be read or understood.
  WAVEFOLD_STATUS_FILE = 3,
  // A GPU or one of its libraries is missing, or failed.
  WAVEFOLD_STATUS_DEVICE = 4,
  // There is no room for the model or the call.
  WAVEFOLD_STATUS_OUT_OF_MEMORY = 5,
  // A bug in wavefold. Free the model or the stream, and use it no more.
  WAVEFOLD_STATUS_BUG = 6,
} WavefoldStatus;

// The kind of a tensor's numbers. A boolean is one byte.
typedef enum WavefoldDtype {
  WAVEFOLD_DTYPE_F32 = 0,
  WAVEFOLD_DTYPE_F64 = 1,
  WAVEFOLD_DTYPE_F16 = 2,
  WAVEFOLD_DTYPE_BF16 = 3,
  WAVEFOLD_DTYPE_BOOL = 4,
  WAVEFOLD_DTYPE_I8 = 5,
  WAVEFOLD_DTYPE_I16 = 6,
  WAVEFOLD_DTYPE_I32 = 7,
  WAVEFOLD_DTYPE_I64 = 8,
  WAVEFOLD_DTYPE_U8 = 9,
  WAVEFOLD_DTYPE_U16 = 10,
  WAVEFOLD_DTYPE_U32 = 11,
  WAVEFOLD_DTYPE_U64 = 12,
} WavefoldDtype;

// Where the batch lies in the input and the output of a state dict, which does not record that.
typedef enum WavefoldOrder {
  // Not said, as for an ONNX graph.
  WAVEFOLD_ORDER_UNKNOWN = 0,
  // `[length, batch, width]`.
  WAVEFOLD_ORDER_LENGTH_FIRST = 1,
  // `[batch, length, width]`.
  WAVEFOLD_ORDER_BATCH_FIRST = 2,
} WavefoldOrder;

// A model on a device. Any number of threads may use it at once.
typedef struct WavefoldModel WavefoldModel;

// The results of one call, which own their memory.
typedef struct WavefoldOutputs WavefoldOutputs;

// The inputs, outputs and state of one sequence, on the CPU. It is for one thread at a time.
//
// Between making and freeing it, its functions allocate nothing, take no lock and make no system call, unless they fail.
typedef struct WavefoldStream WavefoldStream;

// A named array in main memory.
typedef struct WavefoldTensor {
  // That of the model's input or output.
  const char *name;
  // A `WavefoldDtype`. An input is converted to the one that the model takes.
  uint32_t dtype;
  // The number of dimensions.
  size_t rank;
  // Their lengths, outermost first.
  const size_t *shape;
  // The numbers, dense and in row-major order.
  const void *data;
} WavefoldTensor;

// How to load a model. Each field that is 0 or NULL has its default.
typedef struct WavefoldOptions {
  // "cpu", which is the default, "cuda", "cuda:N", or "auto" for a GPU if there is one.
  const char *device;
  // On a GPU: "f32", which is the default, "tf32", "f16" or "bf16".
  const char *precision;
  // On the CPU, the most threads of a call. The default is one for each core.
  size_t threads;
  // For a state dict that also holds other tensors, the prefix of the recurrent module.
  const char *module;
  // For a state dict, a `WavefoldOrder`.
  uint32_t order;
  // For the state dict of a plain RNN, "tanh" or "relu".
  const char *nonlinearity;
  // One call's inputs, which settle what the file leaves open.
  const struct WavefoldTensor *inputs_like;
  // How many those are.
  size_t inputs_like_count;
} WavefoldOptions;

// One dimension of an input or an output.
typedef struct WavefoldDimension {
  // NULL if its length is fixed. Otherwise each call chooses it, the same for all dimensions of this name.
  const char *name;
  // The fixed length, or else 0.
  size_t length;
} WavefoldDimension;

// An input or an output of a model.
typedef struct WavefoldPort {
  // What a tensor for it is called.
  const char *name;
  // A `WavefoldDtype`.
  uint32_t dtype;
  // The number of dimensions.
  size_t rank;
  // Those, outermost first.
  const struct WavefoldDimension *dimensions;
  // Whether it is an input that is zeros when a call leaves it out.
  bool is_optional;
} WavefoldPort;

// A piece of a stream's state.
typedef struct WavefoldCarry {
  // The input that holds it.
  const char *input;
  // The output whose value that takes after each step.
  const char *output;
} WavefoldCarry;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Loads an ONNX graph, or the state dict of an LSTM, GRU or RNN. `options` may be NULL.
//
// It sets `*model`, to NULL if it fails.
enum WavefoldStatus wavefold_model_open(const char *path,
                                        const struct WavefoldOptions *options,
                                        struct WavefoldModel **model);

// The same from the `size` bytes that such a file holds.
enum WavefoldStatus wavefold_model_from_bytes(const void *bytes,
                                              size_t size,
                                              const struct WavefoldOptions *options,
                                              struct WavefoldModel **model);

// Frees a model, which may be NULL. Its streams and outputs live on.
void wavefold_model_free(struct WavefoldModel *model);

// Points `*ports` to the `*count` inputs of a model. They last until it is freed.
enum WavefoldStatus wavefold_model_inputs(const struct WavefoldModel *model,
                                          const struct WavefoldPort **ports,
                                          size_t *count);

// The same for its outputs.
enum WavefoldStatus wavefold_model_outputs(const struct WavefoldModel *model,
                                           const struct WavefoldPort **ports,
                                           size_t *count);

// Computes every output from `count` inputs.
//
// It sets `*outputs`, to NULL if it fails.
enum WavefoldStatus wavefold_model_run(const struct WavefoldModel *model,
                                       const struct WavefoldTensor *inputs,
                                       size_t count,
                                       struct WavefoldOutputs **outputs);

// The message of the last failure on this thread, or empty text. It lasts until the next failure on this thread.
const char *wavefold_last_error(void);

// Makes a stream whose inputs have the shapes of these, and at first their values. An optional input may be left out.
//
// It sets `*stream`, to NULL if it fails.
enum WavefoldStatus wavefold_stream_new(const struct WavefoldModel *model,
                                        const struct WavefoldTensor *inputs,
                                        size_t input_count,
                                        const struct WavefoldCarry *carries,
                                        size_t carry_count,
                                        struct WavefoldStream **stream);

// Frees a stream, which may be NULL.
void wavefold_stream_free(struct WavefoldStream *stream);

// Sets all `count` numbers of an input from `data`, which holds them as `dtype`. That must not be a 16-bit float.
//
// An input keeps its numbers until it is written again or carried.
enum WavefoldStatus wavefold_stream_write(struct WavefoldStream *stream,
                                          const char *name,
                                          uint32_t dtype,
                                          const void *data,
                                          size_t count);

// Makes one call on this thread, and carries the state. If it fails, nothing is carried.
enum WavefoldStatus wavefold_stream_step(struct WavefoldStream *stream);

// Sets `*count` to how many numbers an output has.
enum WavefoldStatus wavefold_stream_count(const struct WavefoldStream *stream,
                                          const char *name,
                                          size_t *count);

// Copies all `count` numbers of an output of the latest step to `data`, as `dtype`. That must not be a 16-bit float.
enum WavefoldStatus wavefold_stream_read(const struct WavefoldStream *stream,
                                         const char *name,
                                         uint32_t dtype,
                                         void *data,
                                         size_t count);

// Starts a new sequence: each carried input gets the value that the stream was made with.
enum WavefoldStatus wavefold_stream_reset(struct WavefoldStream *stream);

// Describes the output of this name in `tensor`, whose pointers last until `outputs` is freed.
enum WavefoldStatus wavefold_outputs_get(const struct WavefoldOutputs *outputs,
                                         const char *name,
                                         struct WavefoldTensor *tensor);

// Frees the results of a call. They may be NULL.
void wavefold_outputs_free(struct WavefoldOutputs *outputs);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* WAVEFOLD_H */
