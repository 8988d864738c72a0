/* What the mock counts for one GPU, in the order of `Counts` in mock_cuda.py. */
#include <stdint.h>

typedef struct {
  _Atomic int64_t contexts, allocated, uploads, uploaded, downloads, downloaded,
      peer_copies, kernels, streams, products, convolutions, input_gradients,
      filter_gradients;
} Counts;

/* Returns those of the calling thread's GPU. */
Counts *current_counts(void);
