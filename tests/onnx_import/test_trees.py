"""Tree ensembles, against a plain walk of the same nodes and against ONNX Runtime."""

import operator

import numpy as np
import onnx
import pytest

import fusile
from fusile.ir.dims import value_of
from fusile.targets.cpu.codegen.isa import host_isa
from fusile.targets.cpu.passes.pack_forests import pack_forests
from tests.oracle import assert_agrees, assert_same, node_model, run_onnxruntime

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 0.1, 3e38]
COMPARISONS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
MEMBER = len(COMPARISONS)


def numbers(rng, *dims):
    """Few different ones, so that values often meet thresholds."""
    return np.where(rng.random(dims) < 0.15, rng.choice(SPECIAL, dims), rng.integers(-40, 40, dims) / 2)


class RandomTrees:
    def __init__(self, rng, trees, depth, features, targets, modes, branching=0.8):
        self.nodes, self.leaves, self.targets = [], [], targets

        def grow(levels):
            """Whether it made a leaf, and its number."""
            if levels < depth and (not levels or rng.random() > branching):
                self.leaves.append((int(rng.integers(targets)), rng.integers(-99, 99) / 4))
                return True, len(self.leaves) - 1
            members = rng.choice(80, rng.integers(50), replace=False) / 2 - 20
            test = rng.choice(modes), rng.integers(features), numbers(rng)[()], members, rng.integers(2)
            self.nodes.append((*test, grow(levels - 1), grow(levels - 1)))
            return False, len(self.nodes) - 1

        self.roots = [grow(depth)[1] for _ in range(trees)]

    def model(self, x, aggregate=1, dtype=np.float32):
        modes, features, splits, sets, missing, passed, failed = zip(*self.nodes, strict=True)
        members = [value for mode, each in zip(modes, sets, strict=True) if mode == MEMBER for value in (*each, np.nan)]
        tensors = {
            "nodes_modes": np.array(modes, np.uint8),
            "nodes_splits": np.array(splits, dtype),
            "leaf_weights": np.array([weight for _, weight in self.leaves], dtype),
            "membership_values": np.array(members, dtype),
        }
        lists = {"nodes_featureids": features, "nodes_missing_value_tracks_true": missing, "tree_roots": self.roots}
        for side, children in (("true", passed), ("false", failed)):
            lists[f"nodes_{side}leafs"], lists[f"nodes_{side}nodeids"] = zip(*children, strict=True)
        return node_model(
            "TreeEnsemble",
            {"x": x},
            domain="ai.onnx.ml",
            opset=5,
            n_targets=self.targets,
            aggregate_function=aggregate,
            leaf_targetids=[target for target, _ in self.leaves],
            **{name: list(map(int, values)) for name, values in lists.items()},
            **{name: onnx.numpy_helper.from_array(values) for name, values in tensors.items()},
        )

    def predict(self, x, aggregate=1, dtype=np.float32):
        combine = [lambda votes: sum(votes) / len(self.roots), sum, min, max][aggregate]
        results = np.zeros((len(x), self.targets), x.dtype)
        for row, result in zip(x.tolist(), results, strict=True):
            leaves = [self._leaf(root, row, dtype) for root in self.roots]
            for target in {target for target, _ in leaves}:
                result[target] = combine([weight for own, weight in leaves if own == target])
        return results

    def _leaf(self, node, row, dtype):
        while True:
            mode, feature, split, members, missing, *children = self.nodes[node]
            value = row[feature]
            passes = value in members if mode == MEMBER else COMPARISONS[mode](value, float(dtype(split)))
            is_leaf, node = children[not (passes or (missing and value != value))]
            if is_leaf:
                return self.leaves[node]


@pytest.mark.parametrize("seed", range(12))
def test_random_trees(target, seed):
    rng = np.random.default_rng(seed)
    dtype, stored = [(np.float32, np.float32), (np.float64, np.float64), (np.float32, np.float64)][seed % 3]
    features, aggregate, modes = [1, 5, 19, 300][seed % 4], seed // 3, range(4 if seed % 2 else 7)
    trees = RandomTrees(rng, rng.choice([1, 9, 30]), rng.integers(1, 8), features, rng.integers(1, 5), modes)
    x = numbers(rng, 77, features).astype(dtype)
    engine = fusile.compile(trees.model(x, aggregate, stored), target)
    expected = trees.predict(x, aggregate, stored)
    for rows in (0, 1, 8, 77):
        assert_same(engine.run({"x": x[:rows]}), [expected[:rows]], 0)
    assert engine.variants == 1
    assert target != "cpu" or engine.host_steps == []


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_threads_share_rows_and_trees(compiled, rng, dtype):
    trees = RandomTrees(rng, 203, 5, 11, 2, range(7))
    x = numbers(rng, 1100, 11).astype(dtype)
    model = trees.model(x, dtype=dtype)
    engine, [expected] = compiled(model), fusile.compile(model, "ref").run({"x": x})
    assert_same(expected[:5], trees.predict(x[:5], dtype=dtype), 0)
    for rows in (3, 30, 130, 1100):
        assert_same(engine.run({"x": x[:rows]}), [expected[:rows]], 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_packed_trees_keep_their_meaning(rng, dtype):
    trees, x = RandomTrees(rng, 203, 5, 3, 3, range(7)), numbers(rng, 20, 3).astype(dtype)
    program = fusile.parse_onnx(trees.model(x, dtype=dtype))
    pack_forests(program.main, host_isa(), threads=2)
    [packed] = [at for at in program.main if at.op.name == "packed_forest"]
    assert value_of(packed.op.parts, {"x_0": len(x), "x_1": 3}) > 1
    assert_same(program.evaluate({"x": x}), [trees.predict(x, dtype=dtype)], 0)


def complete_trees(rng, trees, depth, features, classes):
    """The attributes of a classifier, with each tree's nodes numbered as in a heap."""
    size = 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(trees * size), size)
    leaf = node >= size // 2
    lists = {
        "nodes_treeids": 3 * tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_featureids": rng.integers(features, size=len(node)),
        "nodes_values": rng.standard_normal(len(node)),
        "nodes_truenodeids": np.where(leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * node + 2),
        "class_treeids": 3 * tree[leaf].repeat(classes),
        "class_nodeids": node[leaf].repeat(classes),
        "class_ids": np.tile(np.arange(classes), leaf.sum()),
        "class_weights": rng.random(leaf.sum() * classes),
    }
    return {"classlabels_int64s": list(range(10, 10 + max(classes, 2)))} | {key: x.tolist() for key, x in lists.items()}


def classifier(x, **attributes):
    return node_model("TreeEnsembleClassifier", {"x": x}, domain="ai.onnx.ml", opset=3, outputs=2, **attributes)


@pytest.mark.parametrize(
    ("trees", "depth", "features", "classes"),
    [(3, 0, 2, 3), (10, 3, 4, 21), (4, 6, 600, 3), (3, 14, 900, 1), (5, 14, 200_000, 1)],
    ids=["leaves alone", "many classes", "columns of 16 bits", "columns of 10 bits", "nodes of two words"],
)
def test_sizes_of_fields(compiled_once, rng, trees, depth, features, classes):
    x = rng.standard_normal((11, features), np.float32)
    model = classifier(x, **complete_trees(rng, trees, depth, features, classes))
    assert_same(compiled_once(model).run({"x": x}), run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_transforms(target, rng, transform):
    x, attributes = rng.integers(-2, 3, (9, 4)), complete_trees(rng, 1, 3, 4, 3)
    attributes["class_weights"][::4] = [0.0] * 6
    base = [0.0, 0.0, 0.001]
    assert_agrees(
        classifier(x, **attributes, base_values=base, post_transform=transform), target, {"x": x}, tolerance=1e-4
    )


def test_ties_go_to_the_first_class_in_any_batch(target, rng):
    attributes, x = complete_trees(rng, 60, 0, 1, 3), np.zeros((11, 1), np.float32)
    attributes["class_weights"] = (np.eye(3)[rng.permutation(60) % 3] / 60).ravel().tolist()
    assert fusile.compile(classifier(x, **attributes), target).run({"x": x})[0].tolist() == [10] * 11


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "tree 0 has no node 7"),
        ({"nodes_featureids": [-1, 0, 0]}, "the feature -1"),
        ({"nodes_featureids": [4, 0, 0]}, "need 5 features, but a row has 2"),
        ({"nodes_values": [0.5]}, "nodes_values has 1"),
        ({"nodes_modes": ["BRANCH_ODD", "LEAF", "LEAF"]}, "BRANCH_ODD"),
        ({"class_ids": [0, 1, 2, 0, 1, 3]}, r"3 targets, but its leaves name \[3\]"),
        ({"base_values": [1.0, 2.0]}, "2 base_values"),
        ({"post_transform": "TANH"}, "TANH"),
        ({"nodes_colours": [1]}, "nodes_colours"),
    ],
)
def test_malformed_trees(target, rng, change, message):
    x = np.zeros((3, 2), np.float32)
    with pytest.raises(fusile.FusileError, match=message):
        fusile.compile(classifier(x, **complete_trees(rng, 1, 1, 2, 3) | change), target).run({"x": x})
