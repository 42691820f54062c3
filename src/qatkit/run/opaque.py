"""Running the quantizers that Paddle's passes place. Each is a layer with updates of its own, and shows no grid."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils import _pytree as pytree

from qatkit.plan import Site
from qatkit.recording.calls import ROLES, Call

if TYPE_CHECKING:
    from qatkit.run.simulation import Simulation


def on_input(run: "Simulation", name: str, x: Tensor, overwritten: bool) -> Tensor:
    """Call a quantizer once for all the ops that take ``x``, so that its state moves once."""
    if not run.shares_opaque_results:
        run.known.pop(id(x), None)
    conditions, known = run._conditions(name, x), run.known.get(id(x))
    if conditions and known and known.conditions == (*conditions, x._version) and known.values is not None:
        y = known.values
    else:
        y = run.opaque(run.engine.quantizers[name], x.clone() if overwritten else x)
        if conditions and y is not x:
            run._remember(x, conditions, y, None)
    return x.copy_(y) if overwritten else y


def on_weight(run: "Simulation", site: Site, call: Call, *, may_multiply_codes: bool) -> Any:
    """Run a weighted op with its weight quantized, or on codes if ``QuantizationFreezePass`` has asked for that."""
    quantizers, weight = run.engine.quantizers, ROLES[site.kind].weight
    quantizer: Any = quantizers[site.weight]
    if quantizer._multiplies_codes and may_multiply_codes:
        return quantizer._run_on_codes(site, call, quantizers[next(iter(site.inputs.values()))])
    call.set(weight, run.opaque(quantizer, call.get(weight)))
    with run.outside_sites():
        return call.run()


def on_results(run: "Simulation", site: Site, result: Any, in_place: bool) -> Any:
    """Put an op's results through the site's observers."""
    leaves, structure = pytree.tree_flatten(result)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for index, name in site.observers.items():
        if index < len(places):
            x = leaves[places[index]]
            y = run.opaque(run.engine.quantizers[name], x)
            if in_place and y is not x:
                # Through .data in training: the op may have saved its result, and the gradient is the identity.
                (x.data if x.requires_grad else x).copy_(y.detach())
            else:
                leaves[places[index]] = y
    return pytree.tree_unflatten(leaves, structure)
