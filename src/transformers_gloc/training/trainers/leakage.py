"""Text that gives the outcome away: it refers to a given label, or tells the outcome as past fact.

The patterns never see the label. Forecasts ("risk of death"), history ("previous readmission") and the titles of codes
("Brain death") pass.
"""

import re

_SUBJECT = r"(?:patient|he|she|they)"
_ADVERB = r"(?:eventually|ultimately|subsequently|later|finally|then|actually|indeed|unfortunately|sadly|in fact)"
_SPAN = r"(?:(?:more|less|longer|fewer) than |over |under |only |about |at least )?(?:a|\d+|[a-z]+) (?:days|weeks?)"

_GIVEN_LABEL = [
    r"ground[- ]truth|gold[- ](?:label|answer|outcome)|in hindsight|in retrospect",
    r"(?:given|provided|known|true|actual|correct|stated|observed|recorded|supplied) (?:label|outcome|answer)",
    r"(?:label|outcome|answer) (?:(?:is|was|that was) )?(?:given|provided|supplied|known)(?! (?:the|these|this|that))",
    r"the label|label(?:l?ed as| is| was|:) ?\W?(?:yes|no|positive|negative|true|false|[01])",
    r"outcome(?: was|:) \w+",
    r"(?:we are|we were|i am|i was) told",
    r"we (?:already )?know (?:that )?the (?:outcome|answer|patient (?:will|dies|survives))",
]
_PAST_FACT = [
    r"died|passed away|succumbed|(?:is|was) (?:now )?(?:deceased|dead)|(?:pronounced|declared) dead",
    rf"(?:{_SUBJECT}|{_ADVERB}) (?:has |had )?(?:expired|survived)",
    r"survived (?:to discharge|(?:the|this|his|her|their) (?:\w+ )?(?:stay|admission|hospitali[sz]ation))",
    r"(?:did not|didn't) (?:survive|die)|(?:went on to|ended up) (?:die|dying|be(?:ing)? readmitted)",
    r"death occurred|(?:led to|resulted in|ended in|caused) (?:the patient's |his |her |their )?(?:death|readmission)",
    r"(?:was|were) discharged alive|left (?:the )?hospital alive",
    rf"(?:was|were|wasn't|got|has been) (?:not |never |{_ADVERB} )?(?:re-?admitted|re-?hospitali[sz]ed)",
    r"readmission (?:occurred|did not occur|followed)|returned to (?:the )?hospital (?:within|after)",
    rf"(?:stay|admission|hospitali[sz]ation) (?:{_ADVERB} )?(?:lasted|exceeded|turned out)",
    rf"(?:stayed|remained|was hospitali[sz]ed) (?:in (?:the )?(?:hospital|icu) )?(?:for )?{_SPAN}",
    rf"was discharged (?:home )?(?:after {_SPAN}|on day \d+)",
]
# A clause with one of these tells of an earlier stay, of someone else, or of what might happen.
_NOT_THIS_OUTCOME = (
    r"previous(?:ly)?|prior|earlier|history|ago|last (?:year|month)|in the past|if|whether"
    r"|father|mother|brother|sister|parent|spouse|similar patients"
)


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})\b", re.IGNORECASE)


_LABEL, _FACT, _EXCUSE = _any_of(*_GIVEN_LABEL), _any_of(*_PAST_FACT), _any_of(_NOT_THIS_OUTCOME)
_CLAUSE_END = re.compile(r"[.,;!?\n]|\b(?:and|but|because|despite|from|due to)\b|\bprior to\b", re.IGNORECASE)


def leaks_outcome(text: str) -> bool:
    """Whether `text` shows that its writer knew the outcome.

    >>> leaks_outcome("The patient died on day 4."), leaks_outcome("The risk of death is high.")
    (True, False)
    """
    if _LABEL.search(text):
        return True
    return any(_FACT.search(clause) and not _EXCUSE.search(clause) for clause in _CLAUSE_END.split(text))
