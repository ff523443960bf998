"""Terminal output and plots, drawn from stored rows. Nothing here imports torch."""
