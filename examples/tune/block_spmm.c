// out = w x for a w of which only some SIDE x SIDE blocks are kept. They are listed by block row.
// ROWS x WIDTH sums stay in registers.
void block_spmm(const float *w, const int *starts, const int *columns, const float *x, float *out,
                int n) {
  typedef float Vector __attribute__((vector_size(32), aligned(4)));
  enum { SIDE = 16, VECTORS = WIDTH / 8 };
#pragma omp parallel for collapse(2)
  for (int left = 0; left < n; left += WIDTH)
    for (int top = 0; top < n; top += ROWS) {
      Vector sums[ROWS][VECTORS] = {0};
      for (int at = starts[top / SIDE]; at < starts[top / SIDE + 1]; at++)
        for (int k = columns[at] * SIDE, end = k + SIDE; k < end; k++)
          for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < VECTORS; v++)
              sums[row][v] += w[(top + row) * n + k] * ((const Vector *)(x + k * n + left))[v];
      for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < VECTORS; v++) ((Vector *)(out + (top + row) * n + left))[v] = sums[row][v];
    }
}
