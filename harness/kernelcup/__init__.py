"""kernelcup."""
