"""Reading a program's groups out of its text."""

import pytest

from byways.platforms.cpu.groups import groups_of

GLOBAL = "channel_id=1, use_global_device_ids=true, replica_groups="
MESH = GLOBAL + "mesh['x'=2,'y'=4]"


def line(opcode, attributes):
    return f'  %it = f32[] {opcode}(%a), {attributes}, metadata={{op_name="f channel_id=1"}}\n'


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        (GLOBAL + "{{0,2,1},{3,4,5,6,7}}", ["021", "34567"]),
        (GLOBAL + "{}", ["01234567"]),
        (GLOBAL + "[2,4]<=[8]", ["0123", "4567"]),
        (GLOBAL + "[4,2]<=[2,2,2]T(2,1,0)", ["04", "26", "15", "37"]),
        (MESH + " {'x'}", ["04", "15", "26", "37"]),
        (MESH + " {'y','x'}", ["04152637"]),
        (MESH + " {'y':(1)2}", ["02", "13", "46", "57"]),
        (MESH + " {'y':(2)2,'x'}", ["0415", "2637"]),
        (MESH + ", device_ids=([4,2]T(1,0)) {'y'}", ["0246", "1357"]),
        (MESH + ", device_ids=(7,6,5,4,3,2,1,0) {'y'}", ["7654", "3210"]),
        (GLOBAL + "mesh['x'=8,'z'=1] {'z','x'}", ["01234567"]),
    ],
)
def test_each_notation(attributes, groups):
    expected = [tuple(map(int, group)) for group in groups]
    assert groups_of(line("all-reduce", attributes) * 2, 1, 8) == [expected]


@pytest.mark.parametrize(
    ("opcode", "attributes", "groups"),
    [
        ("all-reduce", "replica_groups={{1,0}}", ["30", "41", "52"]),
        ("all-gather-start", "channel_id=2, replica_groups={{1,0}}", ["345012"]),
        ("all-to-all", "channel_id=2, replica_groups={{2,0,1}}", ["201", "534"]),
        ("collective-permute", "channel_id=2, source_target_pairs={{0,1}}", ["012", "345"]),
        ("collective-permute", "source_target_pairs={{0,1}}", ["03", "14", "25"]),
    ],
)
def test_numbers_are_of_replicas_or_of_partitions(opcode, attributes, groups):
    expected = [tuple(map(int, group)) for group in groups]
    assert groups_of(line(opcode, attributes), 2, 3) == [expected]
