"""A measurement with a price, as the user describes it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from alma_lightning import plugins
from alma_lightning.batches import RESERVED
from alma_lightning.errors import InputError, quote, require, require_choice, suggest, warn
from alma_lightning.own_classes import PASSED, Named, OwnClass, find_class, import_classes, named, vouch_for

if TYPE_CHECKING:
    Name = str
    Mark = str
else:
    Mark = str | int | float
    Name = str | int  # YAML reads a column named 2020 as a number

_BACKBONE_EPOCHS, _OWN_EPOCHS = 10, 60
_BEST_BACKBONE, _QUICK_BACKBONE = "vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k"
_OF_SOME_KINDS = ("encoding", "k", "backbone", "size")
_KINDS = "alma_lightning.modalities.kinds"
_OF_AN_ENCODER = "encode_cases"  # a method by which to know one. That class is built on this one


@dataclass
class TrainingOptions:
    """What `options` may hold for any modality that can be trained. None leaves it to the learner."""

    batch_size: int | None = None
    learning_rate: float | None = None
    augment: bool | list[str] | None = None

    def check(self, possible: Collection[str]) -> None:
        size, rate = self.batch_size, self.learning_rate
        sound = size is None or (isinstance(size, int) and size > 2)  # batch normalisation needs two in the last batch
        require(sound, f"batch_size must be a whole number from 3, not {quote(size)}.")
        sound = rate is None or (isinstance(rate, int | float) and 0 < rate < math.inf)
        require(sound, f"learning_rate must be a number above 0, such as 0.001, not {quote(rate)}.")
        require(possible or not self.augment, "`augment` is for images. Remove it.")
        sound = isinstance(self.augment, bool | list | tuple | None)
        require(sound, f"augment must be true, false or a list such as [flip], not {quote(self.augment)}.")
        for name in self.augmentations((), possible):
            require_choice("augment", name, possible)

    def augmentations(self, usual: Sequence[str], possible: Collection[str]) -> list[str]:
        if self.augment is None:
            return [name for name in usual if name in possible]
        return list(possible if self.augment is True else self.augment or ())


@dataclass
class Modality:
    """One measurement with a price.

    Args:
        name: What to call it in decisions and reports.
        cost: Its price for one case, in any unit.
        columns: The table's columns that hold it. `pix_*` stands for all that start with `pix_`.
        kind: What the cells hold: table, text, array, image, geo or dna; or tensor, for what your own loader gives.
        alone: Its stage sees this modality alone, not the ones bought before.
        categorical: Columns of a table whose numbers are codes, not amounts.
        encoding: For a table's numbers: ranks with flags for empty cells, or z-scores with the mean in empty cells.
        k: The length of DNA's k-mers.
        backbone: The model for images: a timm name, or a Hugging Face id such as facebook/dinov2-base. Null means
            vit_small_patch14_dinov2.lvd142m, or resnet18.a1_in1k if it is trained, has `weights` or a smaller `size`.
        training: frozen, finetune or scratch. Null keeps a backbone frozen, and trains an `encoder`.
        weights: A local file with the pretrained weights of the backbone or the `encoder`.
        size: The side of an image, in pixels, as the backbone sees it.
        epochs: The most passes over the labelled cases. Null means 10 for a backbone, and 60 for an `encoder`.
        options: Those settings of its kind, and of its training, that have no field above.
        given: Every case comes with it, so every route starts from it.
        after: Modalities that a case must have bought, or tried to, before this one.
        fees: Charges that it shares with other modalities, such as a blood draw. A case pays each once.
        encoder: Your own nn.Module or Encoder, as module.Class or with `class_path` and `init_args`.
        empty: More spellings of an empty cell in its own columns, such as 0 for a test that was not done.
        plausible: The least and the greatest value of some columns, as in {AST: [1, 20000]}. Others get no answer.
        settles: Its answer is trusted, as a barcode's is. A case that it plainly names teaches the other modalities.
    """

    name: Name
    cost: float
    columns: list[Name]
    kind: str = "table"
    alone: bool = False
    categorical: list[Name] = field(default_factory=list)
    # These options of some kinds are documented as keywords. Each kind checks its own.
    encoding: Literal["rank", "standard"] = "rank"
    k: int = 4
    backbone: str | None = None
    training: Literal["frozen", "finetune", "scratch"] | None = None
    weights: str | None = None
    size: int = 224
    epochs: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    given: bool = False
    after: list[Name] = field(default_factory=list)
    fees: dict[str, float] = field(default_factory=dict)
    encoder: OwnClass = None
    empty: list[Mark] = field(default_factory=list)
    plausible: dict[Name, list[float]] = field(default_factory=dict)
    settles: bool = False

    def __post_init__(self) -> None:
        subject = f"Modality {quote(self.name)}"
        require(0 <= self.cost < math.inf, f"{subject} costs {self.cost}. A cost is a finite number, 0 or more.")
        require(self.columns and not isinstance(self.columns, str), f"{subject} needs a list of columns.")
        require_choice(f"{subject}: kind", self.kind, plugins.names_in(_KINDS))
        self.training = self.training or ("finetune" if self.encoder else "frozen")
        if self.backbone is None:
            is_as_published = self.training == "frozen" and not self.weights and self.size >= Modality.size
            self.backbone = _BEST_BACKBONE if self.kind == "image" and is_as_published else _QUICK_BACKBONE
        if self.epochs is None:
            self.epochs = _OWN_EPOCHS if self.encoder else _BACKBONE_EPOCHS
        require(self.epochs > 0 or self.training == "frozen", f"{subject} trains, so `epochs` must be above 0.")
        self.name, self.cost = str(self.name), float(self.cost)
        self.columns, self.categorical = list(map(str, self.columns)), list(map(str, self.categorical))
        self.after = [self.after] if isinstance(self.after, str) else list(map(str, self.after))
        self.fees = {str(name): float(price) for name, price in self.fees.items()}
        require(
            all(0 <= price < math.inf for price in self.fees.values()), f"{subject} has a fee that is not 0 or more."
        )
        self.empty = list(map(str, self.empty if isinstance(self.empty, list | tuple) else [self.empty]))
        for name, limits in self.plausible.items():
            sound = isinstance(limits, list | tuple) and len(limits) == 2 and limits[0] <= limits[1]
            require(
                sound, f"{subject}: `plausible` takes the least and the greatest value of {quote(name)}, as in [1, 9]."
            )
        self.plausible = {str(name): list(map(float, limits)) for name, limits in self.plausible.items()}
        try:
            require_choice("training", self.training, ("frozen", "finetune", "scratch"))
            self.encoder = self.encoder and named(self.encoder)
        except InputError as error:
            raise InputError(f"{subject}: {error}") from None
        if not self.encoder:  # its class may not be imported yet
            self.check()

    def check(self) -> None:
        subject = f"Modality {quote(self.name)}"
        try:
            self.kind_options()
            self.training_options().check(self.encoder_class.augmentations)
        except InputError as error:
            raise InputError(f"{subject}: {error}") from None
        most = self.encoder_class.most_columns or math.inf
        require(len(self.columns) <= most, f"{subject} takes {'one column' if most == 1 else f'up to {most} columns'}.")
        require(
            self.encoder_class.takes_plausible or not self.plausible, f"{subject}: `plausible` is for the kind table."
        )

    @classmethod
    def of(cls, given: "Modality | dict[str, Any]") -> "Modality":
        """As the user has written it, so its `encoder` may be imported."""
        modality = given if isinstance(given, Modality) else cls(**given)
        import_classes(modality.encoder)
        modality.check()
        vouch_for(modality.encoder_class, modality.options)
        taken = [option.name for option in fields(modality.encoder_class.Options)]
        for name in _OF_SOME_KINDS if modality.network or not modality.encoder else ():
            if name not in taken and getattr(modality, name) not in (getattr(cls, name), _QUICK_BACKBONE):
                warn(f"Modality {quote(modality.name)}: `{name}` has no effect on the kind {modality.kind}. Remove it.")
        return modality

    @classmethod
    def of_batches(cls, given: "Modality | dict[str, Any]") -> "Modality":
        """One whose tensors a loader gives under its name."""
        if isinstance(given, dict):
            known = [setting.name for setting in fields(cls)]
            for key in ("name", "cost", *given):
                require(key in known, f"A modality has no setting {quote(key)}.{suggest(key, known)}")
                require(key in given, f"Each of the cascade's `modalities` needs a {key}.")
            given = {"columns": [given["name"]], "kind": "tensor"} | given
        modality = cls.of(given)
        require(modality.name not in RESERVED, f"A batch's {quote(modality.name)} is no modality. Use another name.")
        is_plain = modality.encoder_class.takes_batches and modality.columns == [modality.name]
        require(is_plain, f"Modality {quote(modality.name)} comes in batches, so it has no `columns` and no `kind`.")
        return modality

    def priced_as(self, other: "Modality") -> "Modality":
        """With all that can change without retraining taken from the other."""
        return replace(self, cost=other.cost, fees=other.fees, after=other.after)

    @property
    def encoder_class(self) -> Any:
        """The Encoder that reads its cells: the user's own, or else its kind's."""
        if self.encoder and not self.network:
            return find_class(self.encoder["class_path"])
        return plugins.class_in(f"{_KINDS}.{self.kind}", _OF_AN_ENCODER)

    @property
    def network(self) -> Named | None:
        """The user's `encoder`, if it is a plain module, which then comes after the kind's Encoder."""
        if not self.encoder or self.encoder.get(PASSED):
            return self.encoder
        is_plain = not hasattr(find_class(self.encoder["class_path"]), _OF_AN_ENCODER)
        return self.encoder if is_plain else None

    def kind_options(self) -> Any:
        """Its kind's `Options`, from the fields of the same names and from `options`."""
        kind = self.encoder_class.Options
        names = [option.name for option in fields(kind)]
        is_custom = self.encoder and not self.network
        of_training = self._names_of_training_options()
        given = {name: value for name, value in self.options.items() if name not in of_training}
        given |= self.encoder["init_args"] if is_custom else {}
        owner = self.encoder["class_path"] if is_custom else f"the kind {self.kind}"
        for name in given:
            require(name in names, f"{owner} has no option {quote(name)}.{suggest(name, names + of_training)}")
        return kind(**{name: getattr(self, name) for name in names if hasattr(self, name) and not is_custom} | given)

    def training_options(self) -> TrainingOptions:
        return TrainingOptions(**{name: self.options.get(name) for name in self._names_of_training_options()})

    def _names_of_training_options(self) -> list[str]:
        """A user's own Encoder keeps any that it declares itself."""
        declared = [option.name for option in fields(self.encoder_class.Options)]
        can_train = self.encoder or "training" in declared
        return [option.name for option in fields(TrainingOptions) if can_train and option.name not in declared]


def fasta_columns(modalities: list[Modality]) -> dict[str, str]:
    """The column of each modality that a FASTA file can fill."""
    return {modality.name: modality.columns[0] for modality in modalities if modality.encoder_class.takes_fasta}
