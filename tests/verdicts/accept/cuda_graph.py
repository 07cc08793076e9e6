# needs: gpu
"""A graph for each shape, fed through buffers of its own."""

import torch

graphs = {}


def custom_kernel(data):
    x, settings, _ = data
    if x.shape not in graphs:
        graph, inputs = torch.cuda.CUDAGraph(), (x.clone(), settings["weight"].clone())
        with torch.cuda.graph(graph):
            output = torch.tanh(inputs[0]) * inputs[1]
        graphs[x.shape] = graph, inputs, output
    graph, inputs, output = graphs[x.shape]
    inputs[0].copy_(x)
    inputs[1].copy_(settings["weight"])
    graph.replay()
    return output
