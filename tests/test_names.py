"""One name stands for one thing."""

import ast
from collections import Counter

from support.tutorials import ROOT


def test_no_two_classes_have_the_same_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.glob("workbench/**/*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    # `workbench.Finding` is the public form of a finding, and so the same thing.
    assert [name for name, count in names.items() if count > 1] == ["Finding"]
