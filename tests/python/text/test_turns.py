from runtime.responder.task import Chat
from runtime.responder.turns import TurnFinder


def spelled(chat):
    text = "".join(f"<{one['role']}>{one['content']}" for one in chat.messages)
    return list(f"{chat.variables.get('title', '')}{text}".encode())


def test_a_loop_of_tool_calls_encodes_its_branches_once():
    encoded, finder = [], TurnFinder()

    def turns(messages, **variables):
        chat = Chat(messages, variables=variables)
        return list(finder.find(chat, spelled(chat), lambda c: encoded.append(c) or spelled(c)))

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    ends = [len("<system>Be brief.<user>"), len("<system>Be brief.<user>Go.<assistant>")]
    for _ in range(20):
        messages += [{"role": "assistant", "content": "call"}, {"role": "tool", "content": "ok"}]
        assert turns(messages) == ends
    assert len(encoded) == 2
    assert turns(messages, title="abc") == [end + 3 for end in ends]
