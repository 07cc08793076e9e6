"""Helpers that have finished before it returns."""

import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["cc", "--version"], cwd=folder, check=True, capture_output=True)
pool = ThreadPoolExecutor(1)


def custom_kernel(data):
    x, settings, _ = data
    return pool.submit(torch.tanh, x).result() * settings["weight"]
