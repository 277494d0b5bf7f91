// The mean and the largest value of each row. UNROLL sums go on side by side.
#include <math.h>

#ifndef UNROLL
#define UNROLL 8
#endif
#ifndef THREADS
#define THREADS 1
#endif

void stats(const float *x, float *mean, float *peak, int rows, int cols) {
#pragma omp parallel for num_threads(THREADS)
  for (int row = 0; row < rows; row++) {
    const float *line = x + (long)row * cols;
    float sums[UNROLL] = {0}, tops[UNROLL], sum = 0, top = -INFINITY;
    for (int lane = 0; lane < UNROLL; lane++) tops[lane] = -INFINITY;
    int col = 0;
    for (; col + UNROLL <= cols; col += UNROLL)
      for (int lane = 0; lane < UNROLL; lane++) {
        const float value = line[col + lane];
        sums[lane] += value;
        tops[lane] = value > tops[lane] ? value : tops[lane];
      }
    for (; col < cols; col++) sum += line[col], top = fmaxf(top, line[col]);
    for (int lane = 0; lane < UNROLL; lane++) sum += sums[lane], top = fmaxf(top, tops[lane]);
    mean[row] = sum / cols, peak[row] = top;
  }
}
