"""The public data sets: the origin of each, and the assignment of its images to directories."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import PurePath
from typing import NamedTuple

from PIL import Image

from i2i_zoo.data.public import celeba, cityscapes
from i2i_zoo.data.public.orientation import SourceScore, orient_domains, score_selfie
from i2i_zoo.data.public.sources import Files, Sources
from i2i_zoo.errors import UserError

DIRECTORY_NAMES = ("trainA", "trainB", "testA", "testB")


class PublicDataset(NamedTuple):
    """The definition of one public data set.

    Attributes:
        select_files: Returns the files of each of `directory_names`, by their output names.
        counts: The papers' image count for each of `directory_names`. It is empty if neither paper uses the set.
        origin: The URL of an archive, or a description of the files that the user must download.
        directory_names: The names of the directories to create.
        conversions: The conversion of each directory whose images are not copied unchanged.
        score_source: Identifies the source domain, for a set whose copies disagree on which domain is A.
    """

    select_files: Callable[[Sources], list[Files]]
    counts: tuple[int, ...]
    origin: str
    directory_names: tuple[str, ...] = DIRECTORY_NAMES
    conversions: Mapping[str, Callable[[Image.Image], Image.Image]] = {}
    score_source: SourceScore | None = None


def _select_standard_layout(sources: Sources) -> list[Files]:
    return [sources.find_files(directory, "*") for directory in DIRECTORY_NAMES]


def _select_cat2dog(sources: Sources) -> list[Files]:
    return [sources.find_files(split, animal, "*") for split in ("train", "val") for animal in ("cat", "dog")]


def _select_selfie2anime(sources: Sources) -> list[Files]:
    """Put the selfies in A. The download, Council-GAN's copy, has anime in A, while U-GAT-IT's original has it in B."""
    train_a, train_b, test_a, test_b = _select_standard_layout(sources)
    return [*orient_domains(train_a, train_b, score_selfie), *orient_domains(test_a, test_b, score_selfie)]


def _select_faces(sources: Sources, *groups: Iterable[str]) -> list[Files]:
    """Return the CelebA files for each group of image ids."""
    files_by_id = {
        PurePath(name).stem: (name, file) for name, file in sources.find_files("img_align_celeba", "*").items()
    }
    try:
        return [dict(files_by_id[image_id] for image_id in sorted(group)) for group in groups]
    except KeyError as error:
        raise UserError(f"CelebA's list names image {error.args[0]}, which img_align_celeba lacks.") from None


def _filter_ids(values: Mapping[str, int], expected: int) -> list[str]:
    return [image_id for image_id, value in values.items() if value == expected]


def _select_by_attribute(name: str, sources: Sources) -> list[Files]:
    """Return Council-GAN's split: A has the attribute `name` and B lacks it. Partitions 1 and 2 are the test set."""
    attributes, partitions = celeba.read_attribute(sources, name), celeba.read_partition(sources)
    if unmatched := attributes.keys() ^ partitions.keys():
        raise UserError(f"Image {min(unmatched)} is in only one of CelebA's two lists. The other may be truncated.")
    groups = (
        [image_id for image_id in _filter_ids(attributes, value) if bool(partitions[image_id]) == is_test]
        for is_test in (False, True)
        for value in (1, 0)
    )
    return _select_faces(sources, *groups)


def _select_face2metface(sources: Sources) -> list[Files]:
    male = celeba.read_attribute(sources, "Male")
    men, women = _filter_ids(male, 1), _filter_ids(male, 0)
    train, test = _select_faces(sources, men[:750] + women[:750], men[750:900] + women[750:900])
    paintings = sources.find_files("images", "*.png")
    return [train, paintings, test, dict(list(paintings.items())[:300])]


def _select_female2cartoon(sources: Sources) -> list[Files]:
    women = _filter_ids(celeba.read_attribute(sources, "Male"), 0)
    train, test = _select_faces(sources, women[:1500], women[1500:1800])
    return [
        train,
        sources.find_files("cartoon_data", "trainB", "*"),
        test,
        sources.find_files("cartoon_data", "testB", "*"),
    ]


_CYCLEGAN_URL = "https://efrosgans.eecs.berkeley.edu/cyclegan/datasets/{}.zip"
_CYCLEGAN_OTHERS = (
    "apple2orange summer2winter_yosemite monet2photo cezanne2photo ukiyoe2photo vangogh2photo maps facades "
    "iphone2dslr_flower"
)
_CELEBA = "CelebA's img_align_celeba, list_attr_celeba and list_eval_partition (from its authors, or Kaggle's copy)"

PUBLIC_DATASETS = dict(
    horse2zebra=PublicDataset(_select_standard_layout, (1067, 1334, 120, 140), _CYCLEGAN_URL.format("horse2zebra")),
    cityscapes=PublicDataset(
        cityscapes.select_files,
        (2975, 2975, 500, 500, 2975, 500),
        "gtFine_trainvaltest.zip and leftImg8bit_trainvaltest.zip (from cityscapes-dataset.com, with an account)",
        (*DIRECTORY_NAMES, "trainLabels", "testLabels"),
        dict.fromkeys(DIRECTORY_NAMES, cityscapes.resize_scene)
        | dict.fromkeys(["trainLabels", "testLabels"], cityscapes.make_label_map),
        cityscapes.score_color_map,
    ),
    cat2dog=PublicDataset(
        _select_cat2dog, (5153, 4739, 500, 500), "https://www.dropbox.com/s/t9l9o3vsx2jai3z/afhq.zip?dl=1"
    ),
    selfie2anime=PublicDataset(
        _select_selfie2anime,
        (3400, 3400, 100, 100),
        "https://www.dropbox.com/s/9lz6gwwwyyxpdnn/selfie2anime.zip?dl=1",
        score_source=score_selfie,
    ),
    face2metface=PublicDataset(
        _select_face2metface,
        (1500, 1336, 300, 300),
        f"{_CELEBA}, and MetFaces' directory `images` (see NVlabs/metfaces-dataset)",
    ),
    female2cartoon=PublicDataset(
        _select_female2cartoon, (1500, 194, 300, 10), f"{_CELEBA}, and cartoon_data (see minivision-ai/photo2cartoon)"
    ),
    male2female=PublicDataset(partial(_select_by_attribute, "Male"), (68261, 94509, 16173, 23656), _CELEBA),
    glasses=PublicDataset(partial(_select_by_attribute, "Eyeglasses"), (10521, 152249, 2672, 37157), _CELEBA),
) | {name: PublicDataset(_select_standard_layout, (), _CYCLEGAN_URL.format(name)) for name in _CYCLEGAN_OTHERS.split()}
