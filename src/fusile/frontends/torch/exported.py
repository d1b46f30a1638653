"""Reading what `torch.export` gives."""

from pathlib import Path

import torch
from torch.export.graph_signature import InputKind, OutputKind

from fusile.errors import FusileError
from fusile.frontends.torch.decompositions import decompositions
from fusile.frontends.torch.importer import import_graph, with_weights
from fusile.frontends.torch.registry import IMPORTERS
from fusile.frontends.torch.tensors import to_array
from fusile.ir.program import Program


def read_exported(path: Path) -> Program:
    try:
        with path.open("rb") as file:
            exported = torch.export.load(file)
    except OSError as error:
        raise FusileError(f"Cannot read {str(path)!r}: {error.strerror or error}.") from None
    except Exception as error:  # whatever its readers of archives, JSON and pickles raise
        raise FusileError(f"{str(path)!r} is not a file that PyTorch {torch.__version__} can load: {error}") from error
    return import_exported(exported)


def import_exported(exported: torch.export.ExportedProgram) -> Program:
    """The inputs and the outputs are the tensors and the symbolic numbers among the module's, in their flat order."""
    table = torch.export.default_decompositions()
    for op in [op for op in table.keys() if op in IMPORTERS]:  # noqa: SIM118 (iterating would build every entry)
        del table[op]
    table.update(decompositions())
    exported = exported.run_decompositions(table)
    signature, graph = exported.graph_signature, exported.graph
    if changed := [spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]:
        raise FusileError(
            f"The exported program changes {changed[0]!r} in place, which an engine cannot do. "
            "Export the module after eval(), or use torch.compile."
        )
    held = {**exported.state_dict, **exported.constants}
    weights = {spec.arg.name: held[spec.target] for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT}
    results = [node for node in graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    program = import_graph(graph, results, guarded=False)
    needed = weights.keys() & program.main.parameters  # and copied, since their module may go on changing
    return with_weights(program, {name: to_array(weights[name].detach().clone()) for name in needed})
