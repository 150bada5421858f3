import runpy
from pathlib import Path

import pytest
import torch

from support import probed, write_script


@pytest.mark.parametrize("stack_depth", [0, 8])
def test_the_users_own_frame_is_given_however_deep_the_library_is(stack_depth):
    Path("site-packages").mkdir()
    source = """
        import torch

        class Layer(torch.nn.Module):
            def forward(self, x, depth):
                return self(x, depth - 1) if depth else x.log()

        def descend(x, depth):
            return descend(x, depth - 1) if depth else Layer()(x, 12)
    """
    library = write_script(source, "site-packages/deep.py")

    def work():
        runpy.run_path(str(library))["descend"](-torch.ones(2), 12)

    first = probed("overflow_check", work, stack_depth=stack_depth).findings[0]
    assert (first.file, first.line) == (str(library), 5)
    assert first.details["user_frame"] == [__file__, work.__code__.co_firstlineno + 1, "work"]
    assert len(first.details["stack"]) == stack_depth + 2
