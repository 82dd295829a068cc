import pytest
import torch
from torch.nn import functional

from transformers_gloc.models.modeling_code_graph import CodeGraph, GraphAttention

NODES, WIDTH, HEADS = 40, 12, 3


@pytest.fixture
def graph():
    """A random tree, and one node with no edge."""
    torch.manual_seed(0)
    built = CodeGraph(NODES, NODES - 2, WIDTH, 2, HEADS)
    children = torch.arange(1, NODES - 1)
    built.edges = torch.stack([children, (torch.rand(len(children)) * children).long()])
    for parameter in built.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return built


def reference_of(layer: GraphAttention):
    convolution = pytest.importorskip("torch_geometric.nn").GATConv(WIDTH, WIDTH // HEADS, heads=HEADS)
    weights = {"lin.weight": layer.weight, "bias": layer.bias}
    convolution.load_state_dict(
        weights | {"att_src": layer.source_attention[None], "att_dst": layer.target_attention[None]}
    )
    return convolution


@pytest.mark.parametrize("asked", [torch.arange(NODES), torch.tensor([[39, 7], [7, 30]])])
def test_values_and_gradients_equal_those_of_gatconv_on_the_whole_graph(graph, asked):
    states = table = graph.embedding.weight.detach().clone().requires_grad_()
    references = [reference_of(layer) for layer in graph.layers]
    for reference in references:
        states = states + functional.elu(reference(states, torch.cat([graph.edges, graph.edges.flip(0)], dim=1)))
    ours = graph(asked)
    torch.testing.assert_close(ours, states[asked], atol=1e-5, rtol=1e-4)
    ours.sin().sum().backward()
    states[asked].sin().sum().backward()
    torch.testing.assert_close(graph.embedding.weight.grad, table.grad, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        graph.layers[0].target_attention.grad, references[0].att_dst.grad[0], atol=1e-4, rtol=1e-3
    )


def test_huge_scores_stay_finite(graph):
    graph.embedding.weight.data *= 1e4
    assert graph(torch.arange(NODES)).isfinite().all()
