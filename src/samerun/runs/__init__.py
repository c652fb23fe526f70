"""Two traces in, findings out: where two runs part, and every independent cause."""
