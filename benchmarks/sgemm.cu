// C = A B for square matrices whose side every tile divides.
// A block of BLOCK_X x BLOCK_Y threads gives each thread TILE_X x TILE_Y outputs.
extern "C" __global__ void __launch_bounds__(BLOCK_X * BLOCK_Y)
sgemm(const float* __restrict__ a, const float* __restrict__ b, float* out, int n) {
  constexpr int ROWS = BLOCK_Y * TILE_Y, COLS = BLOCK_X * TILE_X, THREADS = BLOCK_X * BLOCK_Y;
  __shared__ float left[ROWS][DEPTH], right[DEPTH][COLS];
  const int thread = threadIdx.y * BLOCK_X + threadIdx.x;
  a += blockIdx.y * ROWS * n, b += blockIdx.x * COLS;
  float sums[TILE_Y][TILE_X] = {};
  for (int first = 0; first < n; first += DEPTH) {
    for (int at = thread; at < ROWS * DEPTH; at += THREADS)
      left[at / DEPTH][at % DEPTH] = a[at / DEPTH * n + first + at % DEPTH];
    for (int at = thread; at < DEPTH * COLS; at += THREADS)
      right[at / COLS][at % COLS] = b[(first + at / COLS) * n + at % COLS];
    __syncthreads();
#pragma unroll
    for (int k = 0; k < DEPTH; k++)
#pragma unroll
      for (int y = 0; y < TILE_Y; y++)
#pragma unroll
        for (int x = 0; x < TILE_X; x++)
          sums[y][x] += left[y * BLOCK_Y + threadIdx.y][k] * right[k][x * BLOCK_X + threadIdx.x];
    __syncthreads();
  }
  out += (blockIdx.y * ROWS + threadIdx.y) * n + blockIdx.x * COLS + threadIdx.x;
#pragma unroll
  for (int y = 0; y < TILE_Y; y++)
#pragma unroll
    for (int x = 0; x < TILE_X; x++) out[y * BLOCK_Y * n + x * BLOCK_X] = sums[y][x];
}
