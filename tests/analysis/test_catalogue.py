import re

import pytest

from i2i_zoo.analysis import catalogue
from i2i_zoo.registry import get_parameters

GROUPS = catalogue.list_components()
NETWORKS = GROUPS["generators"] | GROUPS["discriminators"]


@pytest.mark.parametrize("name", [name for name, cls in NETWORKS.items() if cls.__module__.startswith("i2i_zoo.")])
def test_the_description_of_a_network_documents_each_parameter_once(name):
    entries = re.findall(r"^    (\w+):", catalogue.get_description(NETWORKS[name]), re.M)
    assert sorted(entries) == sorted(get_parameters(NETWORKS[name]))


def test_components_are_grouped_by_role():
    assert "R1Penalty" in GROUPS["losses"] and "TimmBlock" in GROUPS["blocks"]
