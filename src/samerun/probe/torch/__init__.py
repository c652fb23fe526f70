"""The part of the probe that watches PyTorch. It is imported only once the job has imported torch."""
