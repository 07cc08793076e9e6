"""What the runner, the judge and the worker say to each other."""
