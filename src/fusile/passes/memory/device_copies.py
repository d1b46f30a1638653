"""Copies between the host and a device, wherever a value is made on one side and read on the other."""

from fusile.ir.builtins import Allocate, Buffer, Element, Literal, Parameter, Return
from fusile.ir.module import Instruction, Module
from fusile.ops.memory import CopyFromDevice, CopyToDevice, Lowered, Written
from fusile.passes.memory.allocation_model import AllocationModel


def insert_device_copies(module: Module, model: AllocationModel) -> None:
    """Parameters and results are on the host, unless resident. Literals and allocations serve either side."""
    first = next(at for at in module if not isinstance(at.op, Parameter))
    for parameter in module.parameters.values():
        module.move(parameter, before=first)
    base: dict[Instruction, Instruction] = {}
    made_on_device = set(filter(model.resident, module.parameters.values()))
    sent: dict[Instruction, Instruction] = {}
    fetched: dict[Instruction, Instruction] = {}

    def on_device(x: Instruction) -> Instruction:
        """The whole of a value is copied once, and viewed again."""
        if base[x] in made_on_device or isinstance(base[x].op, Literal | Buffer):
            return x
        views = [x]
        while views[-1] not in sent and (viewed := views[-1].viewed):
            views.append(viewed)
        if (source := views.pop()) not in sent:
            # All inputs go first, which leaves the kernels in one unbroken run.
            before = first if isinstance(source.op, Parameter) else module.after(source)
            sent[source] = module.insert(CopyToDevice()(source, Allocate(source.shape)()), before, source.origins)
        for view in reversed(views):
            sent[view] = module.insert(view.reading(sent[view.inputs[0]]), before=module.after(view))
        return sent[x]

    def on_host(x: Instruction, reader: Instruction) -> Instruction:
        if base[x] in made_on_device and x not in fetched:
            fetched[x] = module.insert(CopyFromDevice()(x), before=reader, origins=x.origins)
        return fetched.get(x, x)

    for at in module:
        if isinstance(at.op, Written):
            made_on_device.add(at)
        base[at] = base[at.viewed] if at.viewed and at not in made_on_device else at
        if at.viewed or not at.inputs:
            continue
        picked = isinstance(at.op, Element) and at.inputs[0] in made_on_device
        if isinstance(at.op, Lowered) or (at.aliased and model.has_kernel(at)) or model.controls(at) or picked:
            made_on_device.add(at)
        there = at in made_on_device or model.reads_device(at)
        wanted = [there or (isinstance(at.op, Return) and model.resident(x)) for x in at.inputs]
        module.set_inputs(at, [on_device(x) if on else on_host(x, at) for x, on in zip(at.inputs, wanted, strict=True)])
