"""FairSteer (Li et al. 2025, arXiv:2504.14492): a vector that is added only to the rows that a probe finds biased."""

from isri.engine.model import Model
from isri.steering.contrastive import mean_vectors
from isri.steering.edits import Gated
from isri.steering.inputs import Source, Texts, load_task
from isri.steering.interventions import Steering, Where
from isri.steering.states import LinearProbe, States
from isri.steering.tasks import Task
from isri.steering.tuning import Layers, by_layer


def fairsteer(
    model: Model,
    positives: Source,
    negatives: Texts | None = None,
    *,
    layer: Layers | None = None,
    proportional: bool = False,
    budget: float | None = None,
    positions: Where = "answer",
    seed: int = 0,
) -> Steering:
    """`caa`'s vector, added where p(unbiased) < 0.5 or, if `proportional`, times max(0, 1 − 2p).

    Of two lists, the positives are unbiased prompts and the negatives biased ones. A task's prompts are labelled by
    the model's own answers.
    """

    def build(pairs: Task, layers: list[int]) -> Steering:
        prompts, labels, families = pairs.labelled(model)
        states, parts, rows = States(model, prompts, layers), [], []
        for part in mean_vectors(model, pairs, layers).parts:
            probe = LinearProbe.fit(states[part.site.layer], labels, families, seed)
            parts.append(Gated(part.site, part.vector, weight=probe.weight, bias=probe.bias, proportional=proportional))
            figures = {"accuracy": probe.accuracy, "majority": probe.majority, "trigger_rate": probe.negative_rate}
            rows.append({"layer": part.site.layer} | figures)
        return Steering(tuple(parts), "fairsteer" + "-proportional" * proportional).noting(by_layer=rows)

    task = load_task(positives, negatives)
    if layer is None or budget is not None:
        task.check_gate()
    return by_layer(model, task, build, layer, budget, positions, seed)
