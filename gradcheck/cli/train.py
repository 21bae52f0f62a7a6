"""`gradcheck train`."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import BackendError, InputError, NotFiniteError, UnsupportedError
from gradcheck.report.text import printable

if TYPE_CHECKING:
    from onnx import ModelProto

    from gradcheck.training import Arrays, Batches, Trainer

_MODEL = "For a model that has no training_info yet"
# Lines: enough for a whole layer of a transformer.
_MOST_LISTED = 24


def _setting(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=_MODEL, show_default=False)


def command(
    model: options.Model,
    data: Annotated[
        Path, typer.Option(metavar="F", help="An .npz with an array for each input, and `target`.")
    ],
    output: options.Output,
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the data.")] = 10,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: the model's own if fixed, else 32.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Shuffles the samples.")] = 0,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="X", help="Default: a checkpoint's own, else 0.001.")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="F",
            help="Save the training model after each epoch. If it is there already, resume from it.",
        ),
    ] = None,
    validation: Annotated[
        Path | None,
        typer.Option(metavar="F", help="An .npz like --data, whose loss is shown after each epoch."),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Partition the gradients. Default: mpiexec's, or 1."),
    ] = None,
    backend: options.Backend = None,
    imports: options.Imports = None,
    loss: Annotated[str | None, _setting("NAME", "cross-entropy (the default), mse or an output.")] = None,
    optimizer: Annotated[
        str | None, _setting("NAME", "sgd, momentum, adagrad or adam (the default).")
    ] = None,
    train: Annotated[
        list[str] | None, _setting("GLOB", "Train only these weights or modules. Repeatable.")
    ] = None,
    freeze: Annotated[list[str] | None, _setting("GLOB", "Do not train these. Repeatable.")] = None,
    class_axis: Annotated[
        int | None, _setting("N", "The axis of the classes. Default: a final softmax's, or 1.")
    ] = None,
    from_logits: Annotated[
        bool | None,
        _setting(
            None,
            "Whether the output holds logits, if the graph does not show it.",
            "--from-logits/--no-from-logits",
        ),
    ] = None,
    batch_statistics: Annotated[
        bool, _setting(None, "Run BatchNormalization in training mode.", "--batch-statistics")
    ] = False,
    straight_through: Annotated[bool, _setting(None, options.STRAIGHT_THROUGH, "--straight-through")] = False,
    ignore_index: Annotated[int | None, _setting("N", "A label that cross-entropy leaves out.")] = None,
    max_norm: Annotated[float | None, _setting("X", "Clip the norm of all gradients together.")] = None,
) -> None:
    """Train a model on the arrays of an .npz file, and write the trained inference model."""
    options.check_writable(output)
    options.check_writable(checkpoint, update=True)
    from gradcheck.catalog import read_arrays
    from gradcheck.graph import check_training_path, load_model
    from gradcheck.training import Batches, Trainer, resumable, set_learning_rate, training_model
    from gradcheck.validation import located

    if checkpoint:
        check_training_path(checkpoint)
    options.import_all(imports)
    given: dict[str, Any] = {"loss": loss, "optimizer": optimizer}
    given |= {"train": train or None, "freeze": freeze or None, "class_axis": class_axis}
    given |= {"batch_statistics": batch_statistics or None, "straight_through": straight_through or None}
    given |= {"ignore_index": ignore_index, "max_norm": max_norm, "from_logits": from_logits}
    settings = {name: value for name, value in given.items() if value is not None}
    source, sets = load_model(model), [(path, read_arrays(path)) for path in (data, validation) if path]
    if source.training_info and settings:
        flag = "--" + next(iter(settings)).replace("_", "-")
        raise InputError(f"{flag} does not apply: {model} has its own training_info")
    source = source if source.training_info else training_model(source, **settings)
    first = _Progress.of(source)
    source = (resumable(source, checkpoint) if checkpoint else None) or source
    reached = _Progress.of(source)
    if learning_rate is not None:
        set_learning_rate(source, learning_rate)
    backend = backend or "onnxruntime"
    try:
        trainer = Trainer(source, backend, ranks=ranks)
        lines, batches = list(_selection(source, trainer)), []
        for path, arrays in sets:
            with located(path):
                batches.append(Batches(arrays, trainer.inputs, batch_size, seed))
                batches[-1].check(trainer.check, partial(_can_train, source, backend))
        del source
        if validation and not trainer.has_loss:
            raise InputError(f"--validation does not apply: {model} computes no loss")
        per_epoch = batches[0].per_epoch
        position = reached.position(per_epoch)
        done = max(0, position - first.position(per_epoch)) // per_epoch
        if reached != first:
            left = (
                f"{epochs - done} more to go"
                if done < epochs
                else f"--epochs {epochs} leaves nothing to train"
            )
            lines.append(f"Resuming from {checkpoint} after epoch {done}: {left}.")
        if trainer.rank == 0:
            print(*map(printable, lines), sep="\n")
        _fit(trainer, range(done + 1, epochs + 1), position, checkpoint, *batches)
    except NotFiniteError as error:
        if trainer.rank == 0:
            advice = "try a lower learning rate, --max-norm, or scaled data"
            print(f"error: at step {trainer.steps + 1} {printable(str(error))}; {advice}", file=sys.stderr)
        raise typer.Exit(1) from None
    except (BackendError, UnsupportedError) as error:
        print(f"error: the backend cannot train this model: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    trainer.export(output)
    if trainer.rank == 0:
        print(f"Wrote {output}, after {trainer.steps} steps.")


@dataclass(frozen=True)
class _Progress:
    """How far a training model has come."""

    steps: int
    epochs: int | None

    @classmethod
    def of(cls, model: "ModelProto") -> "_Progress":
        from gradcheck.graph import count_of, steps_of
        from gradcheck.training import EPOCHS_KEY

        return cls(steps_of(model), count_of(model, EPOCHS_KEY))

    def position(self, per_epoch: int) -> int:
        """The number of its next batch. That is not `steps` if the batch size has changed."""
        return self.steps if self.epochs is None else self.epochs * per_epoch


def _can_train(model: "ModelProto", backend: str, batch: "Arrays") -> bool:
    """Whether a step stays finite. It is taken on a copy of the weights."""
    from gradcheck.training import Trainer

    try:
        Trainer(model, backend, ranks=1).step(batch)
    except NotFiniteError:
        return False
    return True


def _selection(model: "ModelProto", trainer: "Trainer") -> Iterator[str]:
    """What is trained, under the names of PyTorch's modules where the file has kept them."""
    from gradcheck.graph import is_float
    from gradcheck.training import constant_tables, module_paths

    sizes = {
        tensor.name: math.prod(tensor.dims)
        for tensor in model.graph.initializer
        if is_float(tensor.data_type) and tensor.dims
    }
    sizes |= {name: math.prod(shape) for name, shape in trainer.weights.items()}
    paths, count = module_paths(model.graph), sum(sizes[name] for name in trainer.weights)
    tensors, values = f"{len(trainer.weights):,} of {len(sizes):,}", f"{count:,} of {sum(sizes.values()):,}"
    yield f"Training {tensors} tensors, with {values} values:"
    for name, shape in list(trainer.weights.items())[:_MOST_LISTED]:
        path = next((f" ({path})" for path in paths.get(name, ()) if path != name), "")
        yield f"  {name}{path} {list(shape)}"
    if len(trainer.weights) > _MOST_LISTED:
        yield f"  and {len(trainer.weights) - _MOST_LISTED:,} more"
    left = {t.name: t for t in model.graph.initializer if t.name in sizes and t.name not in trainer.weights}
    if tables := sorted(constant_tables(model.graph, left)):
        yield f"Left as constant tables: {options.listed(tables)}"


def _fit(
    trainer: "Trainer",
    epochs: range,
    position: int,
    checkpoint: Path | None,
    batches: "Batches",
    held_out: "Batches | None" = None,
) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, leader = Console(stderr=True), trainer.rank == 0
    if leader and batches.left_out:
        print(f"The batch size is fixed, so each epoch leaves out {batches.left_out} samples at random.")
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not (leader and console.is_terminal),
    ) as progress:
        task = progress.add_task("", total=len(epochs) * batches.per_epoch)
        for epoch in epochs:
            total = samples = 0.0
            for _ in range(batches.per_epoch):
                count, batch = batches.at(position)
                position += 1
                loss = trainer.step(batch)
                total, samples = total + loss * count, samples + count
                progress.update(task, advance=1, description=f"epoch {epoch}, loss {loss:<9.4g}")
            if checkpoint:
                whole, rest = divmod(position, batches.per_epoch)
                trainer.save(checkpoint, epochs=None if rest else whole)
            line = f"epoch {epoch}/{epochs[-1]}: loss {total / samples:.6g}"
            if held_out:
                line += f", validation loss {_mean_loss(trainer, held_out):.6g}"
            if leader:
                print(line, flush=True)


def _mean_loss(trainer: "Trainer", batches: "Batches") -> float:
    losses = [(count, trainer.evaluate(batch)) for count, batch in map(batches.at, range(batches.per_epoch))]
    return sum(count * loss for count, loss in losses) / sum(count for count, _ in losses)
