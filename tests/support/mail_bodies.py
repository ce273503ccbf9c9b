"""Bodies of replies and forwards, as mail programs write them, for a thread whose subject is "Plan"."""

OWN = "Yes, that works."
OLD = "Shall we meet at noon?"
BOB = "Bob Long <bob@example.org>"
RULE = "_" * 32

ATTRIBUTIONS = {
    "Gmail": f"On Mon, 3 Jun 2024 at 10:00, {BOB} wrote:",
    "Gmail, wrapped in the address": "On Mon, Jun 3, 2024 at 10:00 AM Bob Long <\nbob@example.org> wrote:",
    "Gmail, wrapped before the verb": f"On Mon, Jun 3, 2024 at 10:00 AM {BOB}\nwrote:",
    "Gmail, German": f"Am Mo., 3. Juni 2024 um 10:00 Uhr schrieb {BOB}:",
    "Gmail, French": f"Le lun. 3 juin 2024 à 10:00, {BOB} a\nécrit\xa0:",
    "Gmail, Spanish": "El lun, 3 jun 2024 a las 10:00, Bob Long (<bob@example.org>)\nescribió:",
    "Gmail, Swedish": "Den 3 maj 2024 10:15 skrev Bob Long <bob@example.org\n>:",
    "Gmail, Finnish": "ma 3. kesäk. 2024 klo 10.00 Bob Long (bob@example.org)\nkirjoitti:",
    "Gmail, Russian": f"пн, 3 июн. 2024 г. в 10:00, {BOB}:",
    "Gmail, Japanese": f"2024年6月3日(月) 10:00 {BOB}:",
    "Gmail, Chinese": f"{BOB} 于2024年6月3日周一 10:00写道：",
    "Gmail, Turkish": f"{BOB}, 3 Haz 2024 Pzt, 10:00 tarihinde şunu\nyazdı:",
    "Apple Mail, Italian": f"Il giorno 3 giu 2024, alle ore 10:00, {BOB} ha scritto:",
    "Apple Mail, in the quotation": f"> On 3 Jun 2024, at 10:00, {BOB} wrote:\n>",
    "Thunderbird": "On 6/3/24 10:00, Bob Long wrote:",
    "Thunderbird, Dutch": "Op 03-06-2024 om 10:00 schreef Bob Long:",
    "Thunderbird, Polish": "W dniu 3.06.2024 o 10:00, Bob Long pisze:",
    "Gnus": f"{BOB} writes:",
    "A name alone": "Bob wrote:",
}
HEADERS = {
    "Outlook": f"From: {BOB}\nSent: Monday, June 3, 2024 10:00 AM\nTo: Ann\nSubject: Plan",
    "Outlook, plain": "-----Original Message-----\nFrom: Bob\nSent: Monday\nTo: Ann\nSubject: RE: Plan",
    "Outlook, web": f"{RULE}\nFrom: Bob\nSent: Monday\nTo: Ann <a@example.org>; Cy\n<c@example.org>\nSubject: Plan",
    "Outlook Express": f"----- Original Message -----\nFrom: {BOB}\nTo: Ann\nSent: Monday\nSubject: Plan",
    "Outlook, bold": f"*From:* {BOB}\n*Sent:* 3 June 2024 10:00\n*To:* Ann\n*Subject:* Plan",
    "Outlook, German": "Von: Bob\nGesendet: Montag, 3. Juni 2024 10:00\nAn: Ann\nBetreff: AW: Plan",
    "Outlook, French": f"De\xa0: {BOB}\nEnvoyé\xa0: lundi 3 juin 2024 10:00\nÀ\xa0: Ann\nObjet\xa0: Plan",
    "Outlook, Danish": f"Fra: {BOB}\nSendt: 6. maj 2024 09:12\nTil: Ann\nEmne: Plan",
    "Outlook, Danish, plain": f"-----Oprindelig meddelelse-----\nFra: {BOB}\nSendt: 6. maj 2024\nTil: Ann\nEmne: Plan",
    "Outlook, Finnish": "Lähettäjä: Bob\nLähetetty: 3. kesäkuuta 2024 10.00\nVastaanottaja: Ann\nAihe: Plan",
    "Outlook, Polish": f"Od: {BOB}\nWysłano: 3 czerwca 2024 10:00\nDo: Ann\nTemat: Plan\nWażność: Wysoka",
    "Outlook, Russian": f"От: {BOB}\nОтправлено: 3 июня 2024 г. 10:00\nКому: Ann\nТема: Plan",
    "Outlook, Japanese": f"差出人: {BOB}\n送信日時: 2024年6月3日 10:00\n宛先: Ann\n件名: Plan",
    "Outlook, Korean": f"보낸 사람: {BOB}\n보낸 날짜: 2024년 6월 3일 오전 10:00\n받는 사람: Ann\n제목: Plan",
    "Foxmail": "发件人：Bob\n发送时间：2024-06-03 10:00\n收件人：Ann\n主题：Plan",
    "Yahoo": f"On Monday, June 3, 2024 at 10:00:12 AM GMT+1, {BOB} wrote:",
}
# Text of the sender's own that looks like history. It stays in any message.
LOOKALIKES = {
    "memo": "MEMORANDUM\n\nTo: All staff\nFrom: Jane Doe\nDate: 3 March 2025\nSubject: Plan\n\nEconomy class only.",
    "memo on another subject": "Read this.\n\nFrom: Jane Doe\nDate: 3 March 2025\nSubject: Travel\n\nEconomy only.",
    "memo without a date": "Read this.\n\nTo: All staff\nFrom: Jane Doe\nSubject: Plan\n\nEconomy only.",
    "memo on this subject": "Read this.\n\nFrom: Jane Doe\nDate: 3 March 2025\nSubject: Plan\n\nEconomy only.",
    "itinerary to the sender": "Your stay.\n\nFrom: London\nDate: 3 June\nTo: Paris, Ann\n\nBring a passport.",
    "parcel": "It is on its way.\nFrom: Leeds depot\nSent: 3 March\n\nSomebody must sign for it.",
    "itinerary": "Your train.\n\nFrom: Leeds\nTo: York\nDate: 3 June 2024 10:00\n\nBring the ticket.",
    "itinerary with a title": "Your train.\n\n--- Outward ---\nFrom: Leeds\nDate: 3 June\nTo: York\n\nBe early.",
    "German itinerary": "Dein Zug.\n\nVon: Köln\nNach: Bonn\nDatum: 3. Juni 2024\n\nGute Reise.",
    "meeting": "Come along.\n\nHost: cy@example.org\nWhen: 3 June 2024 10:00\nWhere: Room 4\n\nBring lunch.",
    "minutes": "Minutes.\n\nOn 3 March 2025 at 10:15 the auditor wrote:\nAll is in order.\n\nThe board approved.",
    "prompt": "I get this:\n\n>>> sum([1, 2])\n4\n\nThe limit is\n> 500 units\nper day.",
    "citation": "The contract says:\n\n> Payment is due in May.\n\nSo we must pay.",
    "citation with an address": "I asked Cy (cy@example.org), who said:\n> Not before May.\n\nSo we wait.",
    "section": f"First the news.\n\n{RULE}\n\nThen the weather.\n\n----- Part two -----\n\nAnd the sport.",
    "postscript": "See you.\n\nThanks,\nAnn\n\n--\nP.S. Bring the key.",
}
_ASKED = f"{HEADERS['Outlook']}\n\nCan we sign?"
# Replies whose answer, "No, legal refused.", stands in the earlier message or below it.
ANSWERED_WITHIN = {
    "announced": f"My answers are below.\n\n{_ASKED}\nNo, legal refused.",
    "announced as comments": f"See my comments.\n\n{_ASKED}\nNo, legal refused.",
    "announced by its colour": f"Comments in red.\nAnn\n\n{_ASKED} No, legal refused.",
    "announced in German": f"Antworten siehe unten.\n\n{_ASKED}\nNo, legal refused.",
    "tagged": f"Thanks for asking.\n\n{_ASKED}\n[AB] No, legal refused.",
    "tagged in the line": f"Thanks for asking.\n\n{_ASKED} [Ann]: No, legal refused.",
    "signed": f"Thanks for asking.\n\n{_ASKED}\nAnn: No, legal refused.",
    "after an arrow": f"Thanks for asking.\n\n{_ASKED}\n--> No, legal refused.",
    "with nothing above": f"{_ASKED}\n\nNo, legal refused.",
    "with a greeting above": f"Hi Bob,\n\n{_ASKED}\n\nNo, legal refused.",
    "behind the quotation marks": f"See inline.\n\n{ATTRIBUTIONS['Gmail']}\n> Can we sign?\n> No, legal refused.",
    "between quotations": f"Hello.\n\n{ATTRIBUTIONS['Gmail']}\n> Can we sign?\nNo, legal refused.\n> Bye",
    "forwarded in a reply": (
        f"Good question.\n\n---------- Forwarded message ---------\nFrom: {BOB}\nDate: 3 June 2024 10:00\n"
        "Subject: Plan\nTo: Ann\n\nNo, legal refused."
    ),
    "forwarded by Apple Mail in a reply": (
        f"Good question.\n\n> Begin forwarded message:\n>\n> From: {BOB}\n> Subject: Plan\n>\n> No, legal refused."
    ),
}
REPLIES = {
    **{f"above {name}": f"{OWN}\n\n{line}\n> {OLD}\n>\n>> Older.\n" for name, line in ATTRIBUTIONS.items()},
    **{f"below {name}": f"{line}\n\n> {OLD}\n\n{OWN}\n" for name, line in ATTRIBUTIONS.items()},
    **{f"above {name}'s headers": f"{OWN}\n\n{block}\n\n{OLD}\n" for name, block in HEADERS.items()},
}
