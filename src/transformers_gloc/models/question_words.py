"""The words of clinical questions: those that carry no meaning, those that change it, and names that mean the same."""

import re
from functools import lru_cache

#: Words that make a sentence a question about the future, and say nothing of the event. Any other must be in its name.
_FILLER = """
    a about administered an any anytime are at be become becomes becoming begin being calculate can chance chances
    concentration could developing develop develops diagnosed diagnosis do does documented estimate expect
    expected experience experiences forecast get gets getting give given go goes going gonna happen happens have
    having he her him his how i if in initiated is it its know level levels likelihood likely may me measurement
    might need needed needing needs occur occurs odds of on our ordered patient patients performed person placed
    please point predict predicted prescribed probability probable pt put reading receive receives receiving
    recorded require required requires requiring result results risk s shall she show some start started suffer tell
    that the their them there they think this time to treated undergo undergoes undergoing up value values want we
    what whether will with would you
"""
FILLER = frozenset(_FILLER.split())
#: Words that turn a question into one that no forecast answers, each with the reason to give.
REFUSED = {
    "no not non never nor neither without unlikely avoid avoids free off stop stopped discontinued weaned survive "
    "survives survival alive live": "It is a negation. Ask whether the event will happen, and subtract from 1",
    "stay stays remain remains keep keeps throughout sustained still for": "It asks whether a state will last",
    "did was were has had been last past previous previously ago since yesterday already ever currently now": (
        "It is about the past or the present, which the record itself shows"
    ),
    "and or but both either between unless when after before because from": "It joins two questions or conditions",
}
FALLING = "fall|falls|falling|drop|drops|dropping|dip|dips|dipping|sink|sinks|decline|declines|decrease|decreases|down"
RISING = "rise|rises|rising|climb|climbs|climbing|increase|increases|increasing|spike|spikes|jump|jumps"
BELOW = r"below|under|beneath|(?:less|lower|smaller|fewer) than|<"
ABOVE = (
    r"above|over|past|beyond|(?:more|higher|greater|larger) than|exceed(?:s|ing)?|in excess of|surpass(?:es)?|tops?|>"
)
NUMBER_WORDS = [
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]

#: Phrases, rewritten in this order before a question is read.
PHRASES = {
    r"\bwon't\b": "will not",
    r"n't\b": " not",
    r"'ll\b": " will",
    r"\btwenty[- ]four\b": "24",
    r"\bforty[- ]eight\b": "48",
    r"\bseventy[- ]two\b": "72",
    r"\bthirty\b": "30",
    r"\bninety\b": "90",
    r"\b(?:a )?couple of\b": "2",
    r"\bhalf an? (hour|day|year)\b": r"0.5 \1",
    r"(?<=\d),(?=\d{3}\b)": "",
    r"\b(na|k)\+": r"\1",
    r",? (?:if|given that) (?:it is )?measured(?: again)?(?: by then)?": "",
    r"\bpass(?:es|ing)? away\b": "die",
    r"\b(?:leaves?|leaving|(?:get|be) out of|(?:discharged?|released) from) (?:the )?hospital\b": "discharge",
    r"\b(?:comes?|be) back (?:to|in) (?:the )?hospital\b|\breturns? to (?:the )?hospital\b": "readmission",
    r"\b(?:re-?)?(?:admitted|admission|hospitali[sz](?:ed|ation))(?: to (?:the )?hospital)? again\b": "readmission",
    r"\bre-?(?:admitted|admission|admit|hospitali[sz](?:ed|ation))(?: to (?:the )?hospital)?": "readmission",
    r"\b(?:new |hospital )*(?:admitted|admission|hospitali[sz]ed)(?: to (?:the )?hospital)": "admission",
    r"\b(?:new|hospital) admission\b": "admission",
    r"\bhospital discharge\b": "discharge",
    r"\bends? up\b": "",
    r"(\d[\d.]*(?: ?[^\s\d]+)?) or (?:higher|more|greater|above|over)\b(?! ?\d)": r"at least \1",
    r"(\d[\d.]*(?: ?[^\s\d]+)?) or (?:lower|less|fewer|below|under)\b(?! ?\d)": r"at most \1",
    r"\ball[- ]cause\b|\b(?:from|of) any cause\b": "",
    r"\bany code of\b": "",
}
IN_HOSPITAL = r"\b(?:in[- ](?:the )?hospital|inpatient|(?:in|during) (?:this|the|h[ie][sr]) (?:hospital )?(?:stay|admission|hospitali[sz]ation)|before discharge)\b"  # noqa: E501

#: Conditions that are defined by one test being out of range.
OUT_OF_RANGE = {
    "natrem": "sodium",
    "kalem": "potassium",
    "glycem": "glucose",
    "calcem": "calcium",
    "magnesem": "magnesium",
    "phosphatem": "phosphate",
    "chlorem": "chloride",
    "lactatem": "lactate",
}
_SAME = {
    "death": "die dies died dying dead deceased mortality expire expires expired",
    "discharge": "discharged",
    "admission": "admitted hospitalized hospitalization hospitalised hospitalisation",
    "sodium": "na",
    "potassium": "k",
    "chloride": "cl",
    "magnesium": "mg",
    "bicarbonate": "hco3 bicarb",
    "creatinine": "cr creat",
    "urea nitrogen": "bun",
    "hemoglobin": "hb hgb",
    "hematocrit": "hct",
    "platelet": "plt thrombocyte",
    "white blood cell": "wbc leukocyte",
    "red blood cell": "rbc prbc erythrocyte",
    "heart rate": "hr pulse",
    "respiratory rate": "rr",
    "respiratory": "resp respiration",
    "blood pressure": "bp",
    "systolic pressure": "sbp",
    "diastolic pressure": "dbp",
    "mean arterial pressure": "map",
    "temperature": "temp",
    "oxygen": "o2",
    "saturation": "sat",
    "oxygen saturation": "spo2",
    "glasgow coma": "gcs",
    "norepinephrine": "noradrenaline",
    "epinephrine": "adrenaline",
    "acetaminophen": "paracetamol",
    "kidney": "renal",
    "ventilation": "ventilated ventilator",
    "transfusion": "transfused",
    "intubation": "intubated",
}
SYNONYMS = {word: tuple(name.split()) for name, words in _SAME.items() for word in words.split()}


def words_in(text: str) -> list[str]:
    return re.findall(r"\d+(?:\.\d+)?(?!\w)|\w+", text.casefold())


@lru_cache(maxsize=1 << 17)
def name_words(name: str) -> tuple[str, ...]:
    """A name's words, with one spelling for plurals, British forms and common abbreviations.

    Example:
        >>> name_words("Haemoglobin") == name_words("Hgb"), name_words("platelets")
        (True, ('platelet',))
    """
    words: list[str] = []
    for word in words_in(name.replace("_", " ")):
        word = re.sub(r"(?<=\w\w)(?<![isu])s$", "", re.sub(r"[ao]e(?=[dms])", "e", word))
        words += SYNONYMS.get(word, (word,))
    return tuple(words)
