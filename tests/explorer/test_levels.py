"""The graphs that the explorer opens: the operations of a line, and the inside of a module."""

import base64
import itertools
import json
import re
from pathlib import Path

import pytest
from support.programs import namespace, recorded

import workbench
from workbench.explorer.scene import Scene

ENCODER = """
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    y = model(torch.randn(3, 4))
    y[0] = y[1] * y[1]
    loss = y.square().sum()
"""


def titles(level, *kinds):
    return [box["title"] for box in level["boxes"] if box["kind"] in kinds]


def opened(source, **options):
    scene = Scene(recorded(source, **options)._explanation)
    return scene, scene.overview()


@pytest.mark.parametrize("ending", ["loss.backward()", "pass"])
def test_the_offline_page_has_every_operation_and_its_edges_are_next_functions(ending, tmp_path):
    scope = namespace()
    recorded(ENCODER + "    " + ending, scope).to_html(tmp_path / "page.html")
    names = {parameter: f"model.{name}" for name, parameter in scope["model"].named_parameters()}

    def label(node):
        return names[node.variable] if hasattr(node, "variable") else (node._sequence_nr(), type(node).__name__)

    expected, stack, seen = set(), [scope["loss"].grad_fn], set()
    while stack:
        node = stack.pop()
        inputs = [below for below, _ in node.next_functions if below is not None and node not in seen]
        expected.update((label(below), label(node)) for below in inputs)
        seen.add(node)
        stack += inputs

    def drawn_label(box):
        name = box["details"]["name"]
        return name if box["kind"] == "leaf" else ((int(box["id"]) >> 24) - 1, name)

    scene = json.loads(re.search(r'id="scene">(.*?)</script>', (tmp_path / "page.html").read_text("utf-8"))[1])
    of_lines = [level for level in scene["levels"] if not level["summary"]]
    drawn = set()
    for level in of_lines:
        labels = {box["id"]: drawn_label(box) for box in level["boxes"]}
        drawn.update((labels[edge["source"]], labels[edge["target"]]) for edge in level["edges"])
    assert drawn == expected
    addresses = {level["address"] for level in scene["levels"]}
    assert {box["opens"] for level in scene["levels"] for box in level["boxes"]} - addresses == {""}


def test_no_edge_runs_through_a_box_and_no_boxes_overlap():
    scene, _ = opened(ENCODER + "    loss.backward()")

    def overlap(box, left, top, right, bottom):
        return (
            left < box["x"] + box["width"] and box["x"] < right and top < box["y"] + box["height"] and box["y"] < bottom
        )

    levels = scene.with_levels()["levels"]
    assert len(levels) > 30
    for level in levels:
        for one, other in itertools.combinations(level["boxes"], 2):
            assert not overlap(one, other["x"], other["y"], other["x"] + other["width"], other["y"] + other["height"])
        for edge in level["edges"]:
            for (x1, y1), (x2, y2) in itertools.pairwise(edge["points"]):
                assert not any(overlap(box, min(x1, x2), y1, max(x1, x2), y2) for box in level["boxes"])


def test_repeated_blocks_fold_into_one_and_open_level_by_level():
    scene, overview = opened(ENCODER + "    loss.backward()")
    top = scene.level(overview["model"]["opens"])
    (blocks,) = [box for box in top["boxes"] if box["kind"] == "repeats"]
    assert (blocks["title"], blocks["subtitle"]) == ("layers.0 … layers.2", "3 × TransformerEncoderLayer")
    unfolded = scene.level(blocks["opens"])
    assert titles(unfolded, "module") == ["layers.0", "layers.1", "layers.2"]
    block = scene.level(unfolded["boxes"][1]["opens"])
    assert titles(block, "module")[:4] == ["self_attn", "dropout1", "norm1", "linear1"]
    norm = scene.level("module/model.layers.1.norm1")
    (operation,) = [box for box in norm["boxes"] if box["id"] == norm["chosen"]]
    roles = {save["role"]: save["name"] for save in operation["details"]["saves"]}
    assert roles["the weight"] == "model.layers.1.norm1.weight"
    assert {"its input", "the mean", "one over the standard deviation"} < roles.keys()


def test_patterns_and_recurrences_fold_but_layers_with_names_of_their_own_do_not():
    scene, _ = opened("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.c, self.d, self.cell = (nn.Linear(2, 2) for _ in range(5))
                self.deep = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(2, 2), nn.Tanh())])
            def forward(self, x):
                x = self.d(self.c(self.b(self.a(x))))
                for _ in range(60):
                    x = self.cell(x).sin()
                return self.deep(x)
        net = Net()
        net(torch.ones(2)).sum().backward()
    """)
    level = scene.level("module/net")
    assert titles(level, "module", "repeats") == ["a", "b", "c", "d", "cell", "deep"]
    assert level["boxes"][4]["subtitle"] == "60 × Linear, Sin"
    assert scene.level(level["boxes"][4]["opens"])["pages"] == 3
    assert scene.level("module/net.deep")["boxes"][1]["subtitle"] == "3 × Linear, Tanh"


def test_a_findings_path_opens_by_itself_and_colours_the_modules_around_it():
    scene, overview = opened("""
        net = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid()) for _ in range(9)))
        net[6].register_forward_hook(lambda module, args, out: out.mul_(2) if step == 40 else None)
        for step in range(50):
            net(torch.ones(2)).sum().backward()
    """)
    assert overview["model"]["comes_first"]
    (finding,) = overview["findings"]
    level = scene.level(finding["opens"])
    assert ([text for text, _ in level["trail"]], level["caption"]) == (
        ["All code", "net", "6", "1"],
        "as in step 40",
    )
    (operation,) = [box for box in level["boxes"] if box["id"] == level["chosen"]]
    assert operation["details"]["saves"][0]["versions"] == "saved at version 0, then 1"
    top = scene.level("module/net")
    assert [box["states"][-1] for box in top["boxes"] if box["findings"]] == [(finding["moment"], "reached")]
    assert [part["name"] for part in top["summary"]["parts"] if part["states"][-1][1] == "reached"] == ["6"]


def test_a_line_whose_saved_tensors_were_not_read_leads_to_where_they_were(monkeypatch):
    monkeypatch.setattr("workbench.capture.schedule.ALLOWANCE", 0.005)
    monkeypatch.setattr("workbench.capture.schedule.SHARE", 0)
    source = "net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))\nfor _ in range(24): net(torch.ones(2)).sum().backward()"
    scene, overview = opened(source)
    unread = scene.level(overview["rows"][-1]["opens"] + overview["columns"][-1]["start"])
    text, address = unread["read_twin"]
    level = scene.level(address)
    assert text == f"Show {level['caption']}, where they were read"
    assert all(box["details"]["saves"] is not None for box in level["boxes"] if box["kind"] == "operation")


def test_the_still_picture_has_the_drift(tmp_path):
    source = """
        w = nn.Parameter(torch.ones(1))
        opt = torch.optim.SGD([w], 0.1)
        for _ in range(90):
            (w * w).backward()
            opt.step()
    """
    recorded(source).to_html(tmp_path / "page.html")
    picture = base64.b64decode(re.search(r'base64,([^"]+)"', (tmp_path / "page.html").read_text("utf-8"))[1]).decode()
    assert ">Version of w<" in picture
    assert ">version 90<" in picture


def test_a_trace_without_modules_still_names_them_by_their_weights():
    report = workbench.load(Path(__file__).parents[1] / "outside" / "formats" / "1.trace")
    scene = Scene(report._explanation).with_levels()
    assert scene["model"] is None
    level = scene["levels"][0]
    assert [box["details"]["module"] for box in level["boxes"] if box["id"] == level["chosen"]] == ["encoder.lstm"]
