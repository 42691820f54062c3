"""A few texts for an embedder or a reranker that is given no data. Unlike a language model, it can't write its own."""

from qatkit.jobs.reading.samples import Sample
from qatkit.jobs.tasks import Task

KINDS = ("sentence encoder", "reranker", "text classifier")
"""The kinds of model that these texts suit."""

_ANSWERS = {
    "why does bread dough rise": "Yeast feeds on the sugars in flour and gives off gas, which the gluten traps.",
    "How long does the train to the airport take?": "Trains leave the main station every 15 minutes, and reach the "
    "terminal in about half an hour. On Sundays the first one runs at 6:10.",
    "reset a forgotten password": "Click the link below the login form, and we will email you a code.",
    "What causes the tides?": "The Moon pulls harder on the near side of the Earth than on the far side, so the oceans "
    "bulge in two places. Most coasts pass through both bulges each day.",
    "python sort a list of dicts by key": "Call sorted(rows, key=lambda row: row['name']), which returns a new list.",
    "Is the film worth seeing?": "It is slow, too long and badly lit, and even a fine cast can't save the ending.",
    "symptoms of iron deficiency": "People who lack iron often feel tired and cold, look pale, and get short of breath "
    "on stairs. A blood test shows whether the level of ferritin is low.",
    "Can my landlord keep the deposit?": "Under clause 12, the deposit is returned within 30 days, less unpaid rent "
    "and the cost of any damage beyond normal wear.",
    "who won the match last night": "The visitors came from behind to win 3-2, with a header in the last minute.",
    "How do interest rates affect bond prices?": "When rates go up, older bonds pay less than new ones, so they sell "
    "at a discount. The longer a bond has to run, the further its price falls.",
    "best time to plant tomatoes": "Set the seedlings out after the last frost, in a sunny and sheltered bed.",
    "Wann ist das Museum geöffnet?": "Das Museum öffnet von Dienstag bis Sonntag um zehn Uhr. Der Eintritt ist frei.",
}
_PASSAGES_PER_QUERY = 4


def samples(task: Task) -> list[Sample]:
    """Return the texts one by one or, for a reranker, each query with its own answer and some others."""
    passages = [*_ANSWERS.values()] * 2
    texts: list[tuple[str, ...]] = [(text,) for pair in _ANSWERS.items() for text in pair]
    if task.name == "reranker":
        texts = [(query, text) for at, query in enumerate(_ANSWERS) for text in passages[at : at + _PASSAGES_PER_QUERY]]
    return [Sample(content, None, "\n".join(content)) for content in texts]
