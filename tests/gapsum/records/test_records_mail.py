"""E-mail, written by the standard library and as mail programs quote it."""

import base64
import gzip
import mailbox
import time
from email.message import EmailMessage

import pytest
from mail_bodies import ANSWERED_WITHIN, ATTRIBUTIONS, HEADERS, LOOKALIKES, OLD, OWN, REPLIES

from finetune.data.dataset import InputSettings, load_dataset
from finetune.data.documents import read_labelled
from gapsum.records import find_files, read_documents

TEXT = "The café opens on Monday.\n\nFrom then on it’s 5 € a cup."


def message(text=TEXT, subject="Café opening", **content):
    mail = EmailMessage()
    mail["From"] = "Ann <ann@example.org>"
    if subject:
        mail["Subject"] = subject
    mail.set_content(text, **content)
    return mail


def pairs(path):
    return [(row.document, *row.references) for row in read_labelled(str(path), InputSettings())]


@pytest.fixture
def read(tmp_path):
    def read(mail, name="a.eml"):
        (tmp_path / name).write_bytes(bytes(mail).replace(b"\n", b"\r\n"))
        (pair,) = pairs(tmp_path / name)
        return pair

    return read


@pytest.mark.parametrize("cte", ["8bit", "base64", "quoted-printable"])
@pytest.mark.parametrize("charset", ["utf-8", "cp1252"])
def test_encodings(read, charset, cte):
    assert read(message(charset=charset, cte=cte)) == (TEXT, "Café opening")


@pytest.mark.parametrize(
    ("label", "text", "encoding"),
    [
        ("iso-8859-1", TEXT, "cp1252"),
        ("us-ascii", TEXT, "utf-8"),
        ("unknown-8bit", TEXT, "utf-8"),
        ("windows-874", "ประชุมพรุ่งนี้", "cp874"),
        ("iso-8859-8-i", "הספרייה סגורה.", "iso8859-8"),
        ("ks_c_5601-1987", "똠방각하 회의", "cp949"),
        ("x-sjis", "①会議", "cp932"),
        ("gb2312", "朱镕基的会议 €", "gb18030"),
        ("iso-2022-kr", "회의", "iso2022_kr"),
        ("utf-7", "Grüße", "utf-7"),
        ("hex", TEXT, "utf-8"),
        ("koi8-r", "Привет, мир.", "koi8-r"),
        ("iso-2022-jp", "会議は月曜日です。", "iso-2022-jp"),
    ],
)
def test_charsets(read, label, text, encoding):
    head = f"Subject: Grüße\nContent-Type: text/plain; charset={label}\n\n"
    assert read(head.encode() + text.encode(encoding)) == (text, "Grüße")
    if encoding != "utf-8":
        word = base64.b64encode(text.encode(encoding)).decode()
        assert read(f"Subject: =?{label}?B?{word}?=\n\nText.".encode())[1] == " ".join(text.split())


def test_a_space_after_the_transfer_encoding(read):
    assert read(bytes(message(cte="base64")).replace(b"base64", b"base64 "))[0] == TEXT


def test_alternatives_and_attachments(read):
    mail = message()
    mail.add_alternative("<p>Other words.</p>", subtype="html")
    mail.add_attachment("Attached words.", filename="notes.txt")
    mail.add_attachment(bytes(range(256)), maintype="image", subtype="png")
    assert read(mail, "no-suffix") == (TEXT, "Café opening")


def test_html_alone(read):
    html = (
        "<html><head><title>T</title><style>p {color: red}</style></head><body><![if !mso]><![endif]>"
        "<p>The caf&eacute; <b>opens</b>\n on&nbsp;Monday.</p><div>One<br>Two</div><blockquote>A motto.</blockquote>"
        '<div class="gmail_quote"><div>On Mon, Bob &lt;b@example.org&gt; wrote:<br></div>'
        '<blockquote class="gmail_quote">Old<br>words<p>More</p></blockquote></div></body></html>'
    )
    assert read(message(html, "Re: Café", subtype="html"))[0] == "The café opens on Monday.\n\nOne\nTwo\nA motto."


@pytest.mark.parametrize(
    "body",
    [
        f"{OWN}\n\nOn Mon, 3 Jun 2024 at 10:00, Bob <b@example.org> wrote:\n> Old.\n>\n>> Older.\n",
        f"{OWN}\n\nOn Mon, Jun 3, 2024 at 10:00 AM Bob Long <\nb@example.org> wrote:\n\n> Old.\n",
        f"Bob wrote:\n> Old.\n\n{OWN}\n",
        f"{OWN}\nAm 03.06.24 um 10:00 schrieb Bob:\n> Alt.\n",
        f"{OWN}\n\nOn Monday, June 3, 2024, 10:00 AM, Bob wrote:\n\nOld.\n",
        f"{OWN}\n\n -----Original Message-----\nFrom: Bob\nSent: Monday\n\nOld.\n",
        f"{OWN}\n\n{'_' * 32}\nFrom: Bob <b@example.org>\nSent: Monday\nTo: Ann\nSubject: Plan\n\nOld.\n",
        f"{OWN}\n\n*From:* Bob\n*Date:* Monday\n*Subject:* Plan\n\nOld.\n",
        f"{OWN}\n\nVon: Bob\nGesendet: Montag\nAn: Ann\n\nAlt.\n",
    ],
)
def test_quoted_replies_are_left_out(read, body):
    assert read(message(body, "RE: [team] Fwd: AW: Re[2]: Plan: June")) == (OWN, "Plan: June")


@pytest.mark.parametrize(
    "body",
    [
        "Here is what she wrote:\nCome at noon.",
        "Growth was\n>5% in May.",
        "Your train:\nFrom: Leeds\nTo: York\nDate: 3 June\n\nBring the ticket.",
    ],
)
def test_own_words_that_look_like_quotes_stay(read, body):
    assert read(message(body, "Report: May")) == (body, "Report: May")


def test_answers_between_quotes_stay(read):
    assert read(message("> When?\nAt noon.\n> Where?\nHere.\n", "Re: Plan"))[0] == "At noon.\n\nHere."


@pytest.mark.parametrize(
    "forwarded",
    [
        f"---------- Forwarded message ---------\nFrom: Bob\nDate: Monday\nSubject: Plan\nTo: Ann\n\n{OWN}",
        f"Begin forwarded message:\n\n> From: Bob\n> Subject: Plan\n>\n> {OWN}",
        f"From: Bob\nSent: Monday\nTo: Ann\n\n{OWN}",
        f"> Begin forwarded message:\n>\n> From: Bob\n> Subject: Plan\n> Date: Monday\n>\n> {OWN}",
    ],
)
def test_what_is_forwarded_stays_without_its_headers(read, forwarded):
    assert read(message(f"See below.\n\n{forwarded}", "FW: Plan")) == (f"See below.\n\n{OWN}", "Plan")


@pytest.mark.parametrize(("delsp", "space"), [("no", " "), ("yes", "  ")])
def test_flowed_lines_are_joined(read, delsp, space):
    head = f"Subject: Re: Plan\nContent-Type: text/plain; format=flowed; delsp={delsp}\n\n"
    assert read(f"{head}Yes,{space}\nthat{space}\nworks.\n> Old \n> words.\n".encode()) == (OWN, "Plan")


def test_folders_of_messages_and_mailboxes(tmp_path):
    box = mailbox.mbox(tmp_path / "Inbox")
    for mail in (message(cte="8bit"), message(OWN, "Re: Plan")):
        box.add(mail)
    box.close()
    (tmp_path / "b.mbox.gz").write_bytes(gzip.compress((tmp_path / "Inbox").read_bytes()))
    (tmp_path / "c.eml").write_bytes(bytes(message()))
    (tmp_path / "Makefile").write_text("all: one\n")
    expected = [(TEXT, "Café opening"), (OWN, "Plan")] * 2 + [(TEXT, "Café opening")]
    assert pairs(tmp_path) == expected
    texts = [item.text for file in find_files([str(tmp_path)]) for item in read_documents(file.path)]
    assert texts == [text for text, _ in expected]


def test_training_leaves_out_messages_without_a_subject_or_words_of_their_own(tmp_path):
    mails = {f"{n}": message(f"Text {n}.", f"Subject {n}") for n in range(9)} | {"Test results": message()}
    for name, mail in (
        mails | {"x": message(subject=None), "y": message("> Old.", "Re: Plan"), "z": message("")}
    ).items():
        (tmp_path / f"{name}.eml").write_bytes(bytes(mail))
    dataset = load_dataset(str(tmp_path), InputSettings())
    assert [len(split) for split in dataset.splits.values()] == [8, 1, 1]
    assert "(no subject): 1 " in "".join(dataset.notes) and "(no text of their own): 2 " in "".join(dataset.notes)
    assert len(pairs(tmp_path)) == 13


@pytest.mark.parametrize(
    "reply",
    [
        "On 5 Jan 2026, Bob wrote:\n    > Old words.\n    > More.",
        "Am 05.01.2026 um 10:30 schrieb Bob <bob@example.org>:\nOld words.",
        "От: Bob\nОтправлено: 5 января\nТема: Кафе\n\nOld words.",
    ],
)
def test_replies_that_are_indented_or_unmarked(read, reply):
    assert read(message(f"{OWN}\n\n{reply}", "Re: Кафе"))[0] == OWN


def test_what_only_looks_like_a_reply_and_a_forward_as_a_part_stay(read):
    told = "On Monday at 10:30 the client called, and this is what he\nwrote:\n\nWe accept."
    assert read(message(told))[0] == told
    mail = message("See below.")
    mail.add_attachment(message(OWN), disposition="inline")
    assert read(mail)[0] == f"See below.\n\n{OWN}"


def test_a_subject_in_raw_latin_1(read):
    head = "Subject: Grüße aus Köln\nContent-Type: text/plain; charset=iso-8859-1\n\nSchöne Grüße."
    assert read(head.encode("latin-1"))[1] == "Grüße aus Köln"


def test_replies_of_many_programs_and_languages_lose_their_history(read):
    assert {name: read(message(body, "Re: Plan"))[0] for name, body in REPLIES.items()} == dict.fromkeys(REPLIES, OWN)


@pytest.mark.parametrize("subject", ["Plan", "Re: Plan", "Fwd: Plan"])
def test_text_that_looks_like_history_stays_whole(read, subject):
    assert {name: read(message(body, subject))[0] for name, body in LOOKALIKES.items()} == LOOKALIKES


@pytest.mark.parametrize("history", [f"{ATTRIBUTIONS['Gmail']}\n> {OLD}", f"{HEADERS['Outlook']}\n\n{OLD}"])
def test_text_that_looks_like_history_stays_above_real_history(read, history):
    found = {name: read(message(f"{body}\n\n{history}", "Re: Plan"))[0] for name, body in LOOKALIKES.items()}
    assert found == LOOKALIKES


def test_answers_within_the_earlier_message_stay(read):
    texts = {name: read(message(body, "Re: Plan"))[0] for name, body in ANSWERED_WITHIN.items()}
    assert [name for name, text in texts.items() if "No, legal refused." not in text] == []


@pytest.mark.parametrize(
    ("subjects", "has_parent", "is_reply"),
    [
        (["RE: FW: Plan", "[EXT] AW: Plan", "EXTERNAL: Re: Plan", "***SPAM*** R: Plan", "回复：Plan"], False, True),
        (["Plan", "[team] Plan"], True, True),
        (["Továbbítás: Plan", "Továbbítás: Re: Plan", "VS: Plan"], True, False),
        (["Plan", "Notes re: Plan", "Part I: Plan", "Care: Plan"], False, False),
        (["FW: RE: Plan", "EXTERNAL: FW: Plan", "[Fwd: Plan]", "Re: Plan (fwd)", "I: Plan", "VB: Plan"], True, False),
    ],
)
def test_only_a_real_reply_loses_its_history(read, subjects, has_parent, is_reply):
    for subject in subjects:
        mail = message(f"{OWN}\n\n{HEADERS['Outlook, plain']}\n\n{OLD}", subject)
        if has_parent:
            mail["In-Reply-To"] = "<1@example.org>"
        assert (OLD not in read(mail)[0]) == is_reply, subject


def test_a_forwarded_thread_stays_whole(read):
    thread = f"FYI\n\n{HEADERS['Outlook, plain']}\n\nAgreed.\n\n{HEADERS['Outlook, Danish']}\n\n{OLD}"
    assert read(message(thread, "FW: Plan"))[0] == f"FYI\n\nAgreed.\n\n{OLD}"


@pytest.mark.parametrize(
    "history",
    [
        '<div class="moz-cite-prefix">On 6/3/24 10:00, Bob wrote:<br></div><blockquote type="cite">Old.</blockquote>',
        '<blockquote type="cite"><div>On 3 Jun 2024, at 10:00, Bob wrote:</div><br><div>Old.</div></blockquote>',
        "<div>On 6/3/24 10:00, Bob wrote:</div><blockquote>Old.<blockquote>Older.</blockquote></blockquote>",
        '<hr><div id="divRplyFwdMsg"><b>From:</b> Bob<br><b>Sent:</b> Monday<br><b>Subject:</b> Plan</div><p>Old.</p>',
    ],
)
def test_replies_in_html(read, history):
    assert read(message(f"<p>{OWN}</p>{history}", "Re: Plan", subtype="html"))[0] == OWN


def test_html_blocks_are_apart_and_words_are_whole(read):
    html = (
        '<div style="display:none">Preview</div><section>One.</section><section>T<b>wo</b>.</section>'
        "<center>Three.</center><table><tr><td>Four.</td><td>Five.</td></tr></table>"
        '<figure><img alt="logo"><figcaption>Six.</figcaption></figure>'
    )
    assert read(message(html, subtype="html"))[0].split() == ["One.", "Two.", "Three.", "Four.", "Five.", "Six."]


@pytest.mark.parametrize(
    "stub",
    [
        "",
        "Bitte online lesen.",
        "Sales rose by a...",
        "Your mail program cannot show HTML messages, so please ask for another one.",
        "Read it at https://example.org/newsletters/2025/march?reader=0123456789abcdef",
    ],
)
def test_the_html_beside_a_stub_is_read(read, stub):
    mail = message(stub)
    mail.add_alternative("<p>Sales rose by a tenth in March.</p>", subtype="html")
    assert read(mail)[0] == "Sales rose by a tenth in March."


@pytest.mark.parametrize("kind", ["message/rfc822", "application/octet-stream", None])
def test_an_attached_message_stays(read, kind):
    mail = message("See this.", "Fwd: Plan")
    if kind:  # These are in base64.
        maintype, subtype = kind.split("/")
        mail.add_attachment(bytes(message()), maintype=maintype, subtype=subtype, filename="Plan.eml")
    else:
        mail.add_attachment(message())
    assert read(mail)[0] == f"See this.\n\n{TEXT}"


@pytest.mark.parametrize(
    "content",
    [
        f"Content-Type: text/plain; name=message.txt\nContent-Disposition: inline\n\n{OWN}",
        f"Content-Type: text/plain\nContent-Disposition: attachment; filename=a.txt\n\n{OWN}",
        f"Content-Type: multipart/mixed; boundary=gone\n\n{OWN}",
        f"Content-Type: multipart/mixed\n\n{OWN}",
        f"Content-Type: multipart/mixed; boundary=gone\n\n--other\nContent-Type: text/plain\n\n{OWN}\n--other--\n",
        f"Content-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: text/plain\n\n{OWN}\n",
    ],
)
def test_bodies_with_a_name_or_a_damaged_boundary(read, content):
    assert read(f"Subject: Plan\n{content}".encode())[0] == OWN


def test_a_maildir(tmp_path):
    for folder, name in [("new", "1717401600.M1P2.mail.example.org"), ("cur", "1717401601.M1P2.host:2,S")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_bytes(bytes(message(REPLIES["above Gmail"], "Re: Plan")))
    assert pairs(tmp_path) == [(OWN, "Plan")] * 2


def test_a_finnish_reply(read):
    assert read(message(REPLIES["above Outlook, Finnish's headers"], "VS: Plan"))[0] == OWN


@pytest.mark.parametrize(
    "piece", ["a@b ", "-", "1:00 2024 ", "x: y\n", "> x\n", "a:\n", " ", "://", "On x wrote:\n> y\n"]
)
def test_a_long_odd_body_does_not_hold_up_the_reader(read, piece):
    mail = message(piece * (20_000 // len(piece)) + "\nEnd.", "Re: Plan")
    mail.add_alternative("<p>End.</p>", subtype="html")
    start = time.process_time()
    assert read(mail)[0].endswith("End.")
    assert time.process_time() - start < 1


def test_a_forward_keeps_lines_that_follow_its_headers_without_a_gap(read):
    headers = (
        "---------- Forwarded message ---------\nFrom: Bob <b@example.org>\nDate: 3 June\nSubject: Outage\nTo: Ann"
    )
    text, _ = read(message(f"FYI\n\n{headers}\nWarning: the server is down.\n\nBye", "Fwd: Outage"))
    assert text == "FYI\n\nWarning: the server is down.\n\nBye"


@pytest.mark.parametrize(
    "subject", ["EXTERNAL: RE: Plan", "*** SPAM *** Re: Plan", "(External) RE: Fw: Plan", "[Fwd: Plan]", "返信: Plan"]
)
def test_a_thread_has_one_subject_behind_any_gateways_tags(read, subject):
    assert read(message(subject=subject))[1] == "Plan"
