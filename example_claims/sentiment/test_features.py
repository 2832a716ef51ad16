"""Four features of a dictionary on resid6 carry sentiment.

So that nothing large is downloaded, a toy dictionary is trained here, on the reviews' own activations. It shows the
method, and its features are no interpretation of GPT-2. For a published one, use Dictionary.load.
"""

import pytest

from pytest_circuitlens import Dictionary, discovery, protocol

from .reviews import FITTING, JUDGING

pytestmark = pytest.mark.claim(model="gpt2", task=JUDGING, title="Sentiment features")


@pytest.fixture(scope="module")
def circuit():
    from .toy_dictionary import trained_on

    sae = Dictionary(trained_on(FITTING, JUDGING), site="resid6", name="sae")
    return discovery.rank("gpt2", FITTING, sae).top(4)


test_d01 = protocol("D01")
