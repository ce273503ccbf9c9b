import textwrap

import pytest

from gapsum.text.sentences import split_sentences
from gapsum.text.wrapping import join_wrapped_lines

SENTENCES = [
    "The harbour board met on Monday to discuss the dredging of the northern channel, which has silted up since March.",
    "Members agreed with Dr. Ellen Okafor of the Port Authority that a second barge is needed.",
    "Work should begin before the end of the year if the permit arrives.",
    "I asked Captain Reyes what it would cost, and he said about 40,000 pounds.",
]
PARAGRAPH = " ".join(SENTENCES)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n"])
@pytest.mark.parametrize(("first", "others"), [("", ""), ("    ", ""), ("  ", "  "), ("- ", "  "), ("> ", "> ")])
def test_a_paragraph_is_joined_at_any_width(line_end, first, others):
    for width in range(24, 133):
        lines = textwrap.wrap(PARAGRAPH, width, initial_indent=first, subsequent_indent=others)
        assert join_wrapped_lines(line_end.join(lines)) == first + PARAGRAPH, width


@pytest.mark.parametrize("width", [50, 60, 72, 80])
@pytest.mark.parametrize("between", ["\n", "\n\n"])
def test_what_stands_around_wrapped_paragraphs_keeps_its_lines(width, between):
    items = [f"{number}. {sentence}" for number, sentence in enumerate(SENTENCES, 1)]
    parts = ["Harbour news", "Dear Ann,", PARAGRAPH, "What comes next:", *items, "Thanks,", "Bo Lee", "Clerk"]
    assert join_wrapped_lines(between.join(textwrap.fill(part, width) for part in parts)) == between.join(parts)


@pytest.mark.parametrize(
    "text",
    [
        "The harbour board met on Monday and heard a long report from the|Port Authority.",
        "The harbour board met on Monday and heard a long report from Dr.|Okafor.",
        "The board met on Monday. It then heard a long report from Captain|Reyes, who runs the barge.",
        "The depth of the northern channel was first measured by Okafor et al.|[2011] and has fallen since.",
        "The depth of the northern channel at low tide is that given in Eq.|2 and has fallen since.",
        "The dredging of the northern channel will be paid for by the U.S.|government.",
        "The cost of dredging the northern channel, with the barge, will be|$4.5 million.",
        "When the figures for the northern channel came from the lab last week,|I called the board at once.",
        "Please send me the figures for the northern channel before|the meeting",
        "THE SOFTWARE COMES WITH NO PROMISE THAT IT IS FIT FOR|ANY USE, AND ITS MAKERS ARE NOT TO BLAME FOR THE|HARM.",
        "the board met on monday to discuss the dredging of our northern|channel. members want a second barge.",
        "The permit was first asked for when the channel silted up in|2011. It has still not come.",
        "Der Rat hat am Dienstag lange darüber gesprochen, was aus dem alten|Hafen werden soll. Mehrere Nachbarn "
        "wünschen sich einen Park, aber|die Besitzer wollen dort lieber neue Häuser bauen.",
        "Совет порта собрался в понедельник, чтобы обсудить углубление|северного канала. Решено нанять вторую баржу.",
        "The harbour board met on Monday and heard a report from Captain|Reyes about the barge.",
    ],
)
def test_lines_are_joined_at_the_bars(text):
    assert join_wrapped_lines(text.replace("|", "\n")) == text.replace("|", " ")


@pytest.mark.parametrize(
    ("end", "start", "joined"),
    [
        ("north-", "ern", "northern"),
        ("north\xad", "ern", "northern"),
        ("well-", "known", "well-known"),
        ("Anglo-", "French", "Anglo-French"),
        ("deep-", "water", "deep-water"),
        ("pre-", "and post-war", "pre- and post-war"),
    ],
)
def test_a_hyphen_stays_unless_it_divides_a_word(end, start, joined):
    text = "The board met on Monday to discuss the dredging of the {} channel. It is a deep-water port."
    assert join_wrapped_lines(text.format(f"{end}\n{start}")) == text.format(joined)


@pytest.mark.parametrize("width", [14, 20, 35])
def test_chinese_is_joined_without_spaces(width):
    sentences = [
        "港务委员会星期一开会讨论北部航道的疏浚问题，该航道一直淤积。",
        "委员们同意再租用一艘驳船。",
    ] * 2
    assert split_sentences("\n".join(textwrap.wrap("".join(sentences), width)), "zh") == sentences


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(SENTENCES),
        "\n".join(SENTENCES).lower(),
        "\n".join(sentence[:-1] for sentence in SENTENCES).replace("Dr.", "Doctor"),
        "the board met on monday to talk about the channel\nmembers agreed to hire a second barge for it\n"
        "work should begin before the end of the year\ni hope so",
        "the board met on monday to talk about it .\nmembers agreed to hire a second barge .\nwork begins soon .",
        "Harbour board agrees to hire a second barge for the channel\nMembers met on Monday to discuss the dredging.",
        "To do before the move:\n- pack the kitchen and label all the boxes\n- call the van company about the parking",
        "The barge that dredges the northern channel was built in the U.S.\nMembers agreed to hire a second one.",
        "Bring these:\nplain flour\ntwo large eggs from the farm shop\nbutter\na pinch of salt.",
        "a) pack the kitchen and label all the boxes, and\nb) call the van company about the parking.",
        "The tide comes in across the level sand\nAnd lifts the sleeping boats along the bay,\n"
        "While gulls go wheeling slowly toward the land\nTo watch the last pale light go out of day.",
        "The tide comes in across the sand,\nand lifts the boats along the bay;\nthe gulls go wheeling to the land,\n"
        "and so we lose another day.",
        "Best regards,\nBo Lee\nClerk to the Harbour Board of Port Ellen\nbo.lee@example.org\nwww.example.org",
        "From: Bo Lee, Clerk to the Harbour Board of Port Ellen\nTo: Ann Reyes, Master of the barge\nSubject: Mud",
        "| channel | depth in metres at low tide | silted |\n| north   | four and a half, or nearly  | yes    |",
        "for (int boat = 0; boat < count; boat++) {\n    launch(harbour, boats[boat], tide);\n}",
        "港务委员会同意再租用一艘驳船\n委员们星期一开会。",
        "朝辞白帝彩云间，\n千里江陵一日还。",
    ],
)
def test_other_lines_are_left_alone(text):
    assert join_wrapped_lines(text) == text
    assert join_wrapped_lines(text.replace("\n", "\r\n")) == text.replace("\n", "\r\n")
