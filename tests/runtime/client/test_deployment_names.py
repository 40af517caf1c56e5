import pytest


@pytest.mark.parametrize("change", ["promote", "rollback"])
async def test_a_change_to_a_deployment_takes_its_name(cluster, change):
    with pytest.raises(ValueError, match="a name must be"):
        await getattr(cluster, change)(object())
