"""examples/agents.py, whose node is killed in mid-reply."""

from tests.e2e.shell import EXAMPLES


def test_each_message_gets_one_reply_although_the_node_is_killed(shell):
    lines = shell.python(EXAMPLES / "agents.py").succeeds().splitlines()
    said = {
        role: [each.removeprefix(f"{role}: ") for each in lines if each.startswith(f"{role}: ")]
        for role in ("user", "agent", "reminder")
    }
    story, *replies = said["agent"]
    weather = "It is sunny in Oslo. It is sunny in Lima. It is sunny in Pune."

    assert said["user"] == [
        "Tell me a story.",
        "What is the weather in Oslo and Lima and Pune?",
        "Remind me to pack.",
    ]
    assert story.startswith("Once")
    assert story.endswith("[cancelled]")
    assert replies == [weather, "I will remind you."]
    assert said["reminder"] == ["pack."]
    # The reply had begun, and was not yet stored.
    killed = lines.index("  (killed the agent's node)")
    assert any(each.startswith("  (streamed so far: It") for each in lines[:killed])
    assert killed < lines.index(f"agent: {weather}")
