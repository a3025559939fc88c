"""Ships `configs/` inside the package. Everything else is in pyproject.toml."""

from setuptools import find_namespace_packages, find_packages, setup

configs = find_namespace_packages("configs", exclude=["*__pycache__*"])
setup(
    packages=[
        *find_packages(include=["i2i_zoo*"]),
        "i2i_zoo.configs",
        *(f"i2i_zoo.configs.{name}" for name in configs),
    ],
    package_dir={"i2i_zoo.configs": "configs"},
    package_data={"": ["*.png", "*.md", "*.safetensors", "*.txt", "*.html", "py.typed"]},
)
