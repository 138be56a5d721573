"""ExecutorService: the batched stream and the plain RPCs, over the same code."""
