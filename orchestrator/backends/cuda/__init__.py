"""What any back end that writes CUDA needs: a compiler, and its report on a kernel."""
