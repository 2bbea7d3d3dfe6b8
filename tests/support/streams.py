"""CUDA graphs and streams, for the tests that need a real GPU."""

import torch
from cuda.bindings import driver


def capture(function, stream=None):
    """A graph of what `function` launches."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph


def grids(function):
    """The CTAs of each kernel that `function` launches. It fails on anything else, such as a memset."""
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        function()
    handle = driver.CUgraph(graph.raw_cuda_graph())
    _, count = call(driver.cuGraphGetNodes, handle)
    nodes, _ = call(driver.cuGraphGetNodes, handle, count)
    launches = [call(driver.cuGraphKernelNodeGetParams, node)[0] for node in nodes]
    return [launch.gridDimX * launch.gridDimY * launch.gridDimZ for launch in launches]


def side_streams(count):
    """Streams on which all that was enqueued so far is done."""
    torch.cuda.synchronize()
    return [torch.cuda.Stream() for _ in range(count)]


def stall():
    """Keep the current stream busy for about a quarter of a second."""
    torch.cuda._sleep(400_000_000)


def call(function, *arguments):
    """The results of a function of the CUDA driver, which must succeed."""
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__}: {status.name}"
    return results
