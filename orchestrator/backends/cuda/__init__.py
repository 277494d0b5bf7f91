"""What any back end that writes CUDA needs: a compiler and a launcher."""
