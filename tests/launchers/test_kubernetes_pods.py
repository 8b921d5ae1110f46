"""What a deleted pod's conditions say about its node."""

from datetime import UTC, datetime, timedelta

import pytest

from byways.launch.kubernetes.status import is_stranded

CONTAINERS_READY = {"type": "ContainersReady", "status": "True"}
TAINTED = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
DRAINED = TAINTED | {"reason": "EvictionByEvictionAPI"}


@pytest.mark.parametrize(
    ("conditions", "minutes_past_its_grace", "stranded"),
    [
        ([CONTAINERS_READY, TAINTED], -10, True),
        ([TAINTED], -10, False),
        ([TAINTED], 1, True),
        ([DRAINED], 1, False),
        ([DRAINED], 6, True),
    ],
)
def test_a_pod_that_no_kubelet_ends_is_stranded(conditions, minutes_past_its_grace, stranded):
    due = datetime.now(UTC) - timedelta(minutes=minutes_past_its_grace)
    status = {"phase": "Running", "conditions": conditions}
    pod = {"metadata": {"deletionTimestamp": due.isoformat()}, "spec": {}, "status": status}
    assert is_stranded(pod) == stranded
