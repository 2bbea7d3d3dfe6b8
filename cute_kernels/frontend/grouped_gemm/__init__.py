"""The host's side of `grouped_gemm`, whose groups have shapes and addresses of their own."""
