// A weighted sum over each point's square neighbourhood. `grid` has a border of RADIUS all round.
// A block of BLOCK_X x BLOCK_Y threads gives each thread TILE_X x TILE_Y points.
#ifndef RADIUS
#define RADIUS 4
#endif
constexpr int SIDE = 2 * RADIUS + 1;

extern "C" __global__ void __launch_bounds__(BLOCK_X * BLOCK_Y)
stencil(const float* __restrict__ grid, const float* __restrict__ weights, float* out, int n) {
  constexpr int WIDTH = BLOCK_X * TILE_X + SIDE - 1, HEIGHT = BLOCK_Y * TILE_Y + SIDE - 1;
  extern __shared__ float patch[];
  const int left = blockIdx.x * BLOCK_X * TILE_X, top = blockIdx.y * BLOCK_Y * TILE_Y;
  const int pitch = n + SIDE - 1;
  for (int y = threadIdx.y; y < HEIGHT; y += BLOCK_Y)
    for (int x = threadIdx.x; x < WIDTH; x += BLOCK_X)
      if (top + y < pitch && left + x < pitch)
        patch[y * WIDTH + x] = grid[(long)(top + y) * pitch + left + x];
  __syncthreads();

  float sums[TILE_Y][TILE_X] = {};
  const float* own = patch + threadIdx.y * TILE_Y * WIDTH + threadIdx.x;
#pragma unroll
  for (int dx = 0; dx < SIDE; dx++)
#pragma unroll
    for (int dy = 0; dy < SIDE; dy++) {
      const float weight = weights[dy * SIDE + dx];
#pragma unroll
      for (int y = 0; y < TILE_Y; y++)
#pragma unroll
        for (int x = 0; x < TILE_X; x++)
          sums[y][x] += weight * own[(y + dy) * WIDTH + x * BLOCK_X + dx];
    }
#pragma unroll
  for (int y = 0; y < TILE_Y; y++)
#pragma unroll
    for (int x = 0; x < TILE_X; x++) {
      const int row = top + threadIdx.y * TILE_Y + y, column = left + x * BLOCK_X + threadIdx.x;
      if (row < n && column < n) out[(long)row * n + column] = sums[y][x];
    }
}
