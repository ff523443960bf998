"""Everything that runs inside a child process. Only this package and the models import torch."""
