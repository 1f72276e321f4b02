"""Pure Python in place of two native modules that the HTTP clients and the model SDKs import."""

import sys

from bulwark._guest.stand_ins import jiter, ssl


def install() -> None:
    sys.modules.update(jiter=jiter, ssl=ssl)
