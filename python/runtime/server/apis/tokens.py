"""/tokenize and /detokenize, with llama.cpp's fields."""

from pydantic import Field

from runtime.server.bodies import Fields, Items
from runtime.server.service import Service
from runtime.text.messages import Json

MAX_CHARACTERS = 1 << 22


class TokenizeBody(Fields):
    content: str = Field(max_length=MAX_CHARACTERS)
    add_special: bool = False
    parse_special: bool = True

    def answer(self, service: Service) -> Json:
        add_bos = None if self.add_special else False
        tokenizer = service.responder.tokenizer
        return {"tokens": tokenizer.encode(self.content, add_bos, self.parse_special)}


class DetokenizeBody(Fields):
    tokens: Items[int] = Field(max_length=MAX_CHARACTERS)

    def answer(self, service: Service) -> Json:
        return {"content": service.responder.tokenizer.decode(self.tokens)}
