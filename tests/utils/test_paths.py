"""The labels of paths in shared results."""

import pytest

from i2i_zoo.utils.paths import describe_path


@pytest.mark.parametrize(
    ("current", "path", "expected"),
    [
        ("home/user/project", "a/b/c.pth", "a/b/c.pth"),
        ("home/user/project", "{root}/home/user/project/a/b/c.pth", "a/b/c.pth"),
        ("home/user/project", "{root}/data/horse2zebra/testB", "horse2zebra/testB"),
        ("home/user/project", "../photos", "photos"),
        ("home/user/project", "~/a/b/photos", "b/photos"),
        ("home", "user/photos", "photos"),
    ],
)
def test_a_label_is_relative_and_omits_the_home_directory(tmp_path, monkeypatch, current, path, expected):
    (tmp_path / "home/user/project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home/user"))
    monkeypatch.chdir(tmp_path / current)
    assert describe_path(path.format(root=tmp_path)) == expected
