// A family of kernels that differ in their template arguments, as those of CUTLASS and of
// Composable Kernel do.
#pragma once
#include <stdint.h>

template <int ROWS, int COLS>
struct TiledGemm {
  static bool takes(int64_t m, int64_t n) { return m % ROWS == 0 && n % COLS == 0; }

  static void run(const float* a, const float* b, float* out, int64_t m, int64_t n, int64_t k) {
#pragma omp parallel for collapse(2)
    for (int64_t left = 0; left < n; left += COLS) {
      for (int64_t top = 0; top < m; top += ROWS) {
        float acc[ROWS][COLS] = {};
        for (int64_t kk = 0; kk < k; ++kk) {
          for (int r = 0; r < ROWS; ++r) {
#pragma omp simd
            for (int c = 0; c < COLS; ++c) acc[r][c] += a[(top + r) * k + kk] * b[kk * n + left + c];
          }
        }
        for (int r = 0; r < ROWS; ++r)
          for (int c = 0; c < COLS; ++c) out[(top + r) * n + left + c] = acc[r][c];
      }
    }
  }
};
