"""Abbreviations and their readings, and the words that tell one kind of number from another."""


def words(listing: str) -> frozenset[str]:
    return frozenset(listing.split())


def table(listing: str) -> dict[str, str]:
    """Parse entries of the form `spelling spelling: reading`, with commas between them."""
    readings: dict[str, str] = {}
    for entry in listing.split(","):
        spellings, reading = entry.split(":")
        readings |= dict.fromkeys(spellings.split(), " ".join(reading.split()))
    return readings


TITLES = table(
    """mr: mister, mrs: missus, messrs: messieurs, mme: madame, mlle: mademoiselle, dr: doctor,
    drs: doctors, prof: professor, capt: captain, lt lieut: lieutenant, sgt: sergeant,
    cpl: corporal, pvt: private, cmdr cdr: commander, supt: superintendent, insp: inspector,
    msgr: monsignor, revd: reverend, cllr: councillor, atty: attorney, mt: mount"""
)
# These are also words, names or units, so they are titles only before a name.
DOUBTFUL_TITLES = table(
    """ms: miz, col: colonel, gen: general, maj: major, brig: brigadier, adm: admiral,
    rev: reverend, fr: father, sr: sister, sen: senator, sens: senators, rep: representative,
    reps: representatives, gov: governor, pres: president, hon: honorable, rt: right,
    det: detective, amb: ambassador, sec: secretary, ft: fort, pt: point, ste: saint"""
)
# These lead into what follows them, so a capital after the dot does not start a sentence.
CONNECTIVES = table(
    """e.g eg: for example, i.e: that is, vs: versus, cf: compare, viz: namely,
    approx: approximately, incl: including, excl: excluding, esp: especially, attn: attention,
    a.k.a aka: also known as, w/: with, w/o: without, c/o: care of, b/c: because, p.s: P S,
    p.p.s: P P S, n.b: N B"""
)
# These are not words, so they are read with or without a dot.
SHORT_FORMS = table(
    """etc: et cetera, jr jnr: junior, snr: senior, esq: esquire, ltd: limited, inc: incorporated,
    corp: corporation, dept: department, govt: government, assn assoc: association,
    univ: university, intl: international, natl: national, mfg: manufacturing, mgr: manager,
    mgmt: management, asst: assistant, bldg: building, appt: appointment, acct: account,
    amt: amount, avg: average, qty: quantity, misc: miscellaneous, pkg: package, pkt: packet,
    blvd: boulevard, hwy: highway, pkwy: parkway, tbsp: tablespoon, tsp: teaspoon, hrs: hours,
    mins: minutes, yrs: years, wks: weeks, lbs: pounds, mph: miles per hour,
    km/h kph: kilometers per hour, pls plz: please, thx: thanks, n/a: not applicable,
    expy: expressway, y/y yoy: year on year, m/m: month on month, q/q: quarter on quarter, ph: P H,
    at&t: A T and T, and/or: and or, ph.d phd: P H D, b.sc bsc: B S C, m.sc msc: M S C, ll.b: L L B,
    asap: A S A P, qtr: quarter, tmrw tmr: tomorrow, mtg: meeting, ppl: people, wknd: weekend,
    bdrm: bedroom, pty: proprietary, plc: P L C, ios: I O S, btw: by the way, secs: seconds,
    fwy: freeway, ctrl: control"""
)
# These are read only with their dot, and only in this case.
DOTTED_FORMS = table(
    """Co: Company, Bros: Brothers, Sr: Senior, Inst: Institute, Hosp: Hospital, Mtn: Mountain,
    Est: Established, est: estimated, Tel: Telephone, tel: telephone, ibid: ibid, eds: editors,
    doz: dozen, yr: year, hr: hour, Div: Division, Dist: District, Acad: Academy, Assy: Assembly,
    Regt: Regiment, Dir: Director, Exec: Executive, Soc: Society, Ave: Avenue, Rd: Road,
    Calif: California, Fla: Florida, p.a: per annum, ea: each, lg lge: large, sm: small, wk: week,
    wt: weight, ht: height, pp: pages, ff: and following, mfr: manufacturer,
    cont'd contd: continued, orig: originally"""
)
# These are words too, so they are read only where their dot cannot end a sentence.
DOUBTFUL_FORMS = table(
    """min: minimum, max: maximum, temp: temperature, apt: apartment, vol: volume, ref: reference,
    med: medium, trans: translated, feat: featuring, pop: population, fig: figure, elev: elevation,
    alt: altitude, dia diam: diameter, opp: opposite, nr: near, mo: month, ave: avenue, rd: road,
    st: street, ext: extension, no: number, nos: numbers"""
)
# These are read only before a number.
NUMBERED = table(
    """no: number, nos: numbers, pp: pages, pg: page, vol: volume, vols: volumes, ch chap: chapter,
    fig: figure, figs: figures, eq eqn: equation, sec sect: section, para: paragraph, art: article,
    op: opus, ep: episode, pt: part, ver: version, rev: revision, ref: reference, ex: exercise,
    apt: apartment, ste: suite, rm: room, fl: floor, rte rt: route, ext: extension, hwy: highway,
    tel: telephone, ca: circa, est estd: established, max: maximum, min: minimum"""
)
# Of those, the ones that are not also a word or a unit, and so need no dot.
NUMBERED_WITHOUT_DOT = words("no pp pg vol vols ch fig eq eqn para ep apt ste rm rte hwy ext tel")
NUMBERED_LETTERS = table("p: page, v: verse, c: circa, b: born, d: died, r: reigned")

STREETS = table(
    """St: Street, Dr: Drive, Ave Av: Avenue, Rd: Road, Ln: Lane, Ct: Court, Pl: Place, Sq: Square,
    Ter Terr: Terrace, Cres: Crescent, Cir: Circle, Gdns: Gardens, Hts: Heights"""
)
STREET_WORDS = frozenset(STREETS.values()) | words(
    "Boulevard Highway Parkway Expressway Way Close Broadway"
)
STREET_NAMES = words("Wall Main High Elm Oak Maple Pine Market Fleet Downing")
DIRECTIONS = table(
    """N: North, S: South, E: East, W: West, NE: Northeast, NW: Northwest, SE: Southeast,
    SW: Southwest"""
)
STATES = table(
    """AL Ala: Alabama, AK: Alaska, AZ Ariz: Arizona, AR Ark: Arkansas, CA Calif: California,
    CO Colo: Colorado, CT Conn: Connecticut, DE Del: Delaware, FL Fla: Florida, GA Ga: Georgia,
    HI: Hawaii, ID: Idaho, IL Ill: Illinois, IN Ind: Indiana, IA: Iowa, KS Kan: Kansas,
    KY Ky: Kentucky, LA La: Louisiana, ME: Maine, MD Md: Maryland, MA Mass: Massachusetts,
    MI Mich: Michigan, MN Minn: Minnesota, MS Miss: Mississippi, MO Mo: Missouri, MT Mont: Montana,
    NE Neb: Nebraska, NV Nev: Nevada, NH: New Hampshire, NJ: New Jersey, NM: New Mexico,
    NY: New York, NC: North Carolina, ND: North Dakota, OH: Ohio, OK Okla: Oklahoma, OR Ore: Oregon,
    PA Pa: Pennsylvania, RI: Rhode Island, SC: South Carolina, SD: South Dakota, TN Tenn: Tennessee,
    TX Tex: Texas, UT: Utah, VT Vt: Vermont, VA Va: Virginia, WA Wash: Washington,
    WV: West Virginia, WI Wis: Wisconsin, WY Wyo: Wyoming"""
)
# After a name and a comma, these may as well be a degree or a word. They need a ZIP code.
DOUBTFUL_STATES = words("HI ID IN LA ME MD MA MS OH OK OR PA Del Miss Mo Pa")

MONTHS = table(
    """jan: January, feb: February, mar: March, apr: April, may: May, jun: June, jul: July,
    aug: August, sep sept: September, oct: October, nov: November, dec: December"""
)
WEEKDAYS = table(
    """mon: Monday, tue tues: Tuesday, wed weds: Wednesday, thu thur thurs: Thursday, fri: Friday,
    sat: Saturday, sun: Sunday"""
)
CALENDAR = MONTHS | WEEKDAYS
CALENDAR_NAMES = frozenset(CALENDAR.values())
TIME_ZONES = words(
    """UTC GMT BST CET CEST EST EDT CST CDT MST MDT PST PDT ET CT PT IST JST AEST Eastern Central
    Mountain Pacific"""
)
BIBLE_BOOKS = table(
    """Gen: Genesis, Ex Exod: Exodus, Lev: Leviticus, Deut: Deuteronomy, Kgs: Kings, Job: Job,
    Ps Psalms: Psalm, Prov: Proverbs, Eccl: Ecclesiastes, Isa: Isaiah, Jer: Jeremiah, Ezek: Ezekiel,
    Matt: Matthew, Mk: Mark, Lk: Luke, Jn: John, Acts: Acts, Rom: Romans, Cor: Corinthians,
    Gal: Galatians, Eph: Ephesians, Heb: Hebrews, Jas: James, Pet: Peter, Rev: Revelation"""
)

NUMBER_WORDS = words(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand"""
)
# These are said as two numbers, and are neither fractions nor dates.
NUMBER_PAIRS = words("24/7 9/11 50/50 20/20 60/40 70/30 80/20")
# The number after one of these is a name, and is read in pairs: room one oh one.
PAIRED_LABELS = words(
    "room suite apartment flat unit flight route highway interstate box bus boeing form error"
)
# The number after one of these is read digit by digit.
CODE_LABELS = words(
    """pin code zip postcode passcode password extension account id reference serial isbn telephone
    phone fax dial"""
)
# A Roman numeral after one of these is a cardinal.
SERIES = words(
    """act acts annex appendix article book books bowl canto category chapter chapters class
    division episode figure grade level mark part parts phase plate psalm round scene schedule
    section series stage table tier title type volume volumes war"""
)
_OTHER_LABELS = words(
    """block building exhibit exit gate group hepatitis item line model number option page pages
    plan platform point question row rule seat size step terminal vitamin wing zone"""
)
LABELS = PAIRED_LABELS | SERIES | _OTHER_LABELS

# A Roman numeral after one of these is an ordinal: Henry the eighth.
RULERS = words(
    """Albert Alexander Alfonso Alfred Amenhotep Baldwin Benedict Boniface Carlos Catherine Charles
    Christian Clement Cleopatra Constantine Cyrus Darius David Edward Elizabeth Emmanuel Felipe
    Ferdinand Francis Frederick George Gregory Gustaf Gustav Harald Harold Henri Henry Innocent
    Isabella Ivan James John Joseph Julius Justinian Leo Leopold Louis Ludwig Margrethe Mary
    Maximilian Mehmed Mohammed Napoleon Nicholas Otto Paul Pedro Peter Philip Pius Ptolemy Rama
    Rameses Ramesses Ramses Richard Robert Sixtus Thomas Thutmose Urban Wilhelm William Xerxes"""
)
RULERS_TITLES = words("King Queen Pope Emperor Empress Tsar Czar Kaiser Sultan Pharaoh Prince Duke")

# A word of two or three capitals is spelled, unless it is one of these or is shaped like "RAM".
SHORT_WORDS = words(
    """AH AM AN AS AT AW BE BY DO ED EH EX GO HA HE HI HO IF IN IS LO MA ME MY NO OF OH OK ON OR OW
    OX SO TO UH UM UP WE YE YO ACE ACT ADD AGE AGO AID AIM AIR ALE ALI ALL AMP AMY AND ANN ANT ANY
    APE APP ARE ARK ARM ART ASH ASK ASS ATE AVA AWE AXE AYE BEE BOO BYE CRY CUE DIE DRY DUE DYE EAR
    EAT EEL EGG EGO ELF ELM END ERA EVA EVE EYE FEE FLU FLY FOE FRY GYM HMM IAN ICE ILL INK INN IRE
    ITS JOE LEE LIE MIA ODD OFF OIL OLD ONE OOH ORE OUR OUT OWE OWL OWN PEA PIE PLY PRO PRY RYE SEA
    SEE SHE SHH SHY SKI SKY SLY SPA SPY SUE TEA TEE THE THY TIE TOE TOO TRY TWO USE VIA WHO WHY WOE
    YOU ZOO"""
)
# These could be said as words, but are spelled.
INITIALISMS = words(
    """CES CET DIY DOB DOJ DOD FAQ GOP GED HIV LAX LED MIT MOT NIH POV POW RAF RIP SAT SEC SOS SUV
    TOS VIP ACLU ADHD AEST CEST FDIC IAEA IEEE NAACP NCAA OECD UCLA UNHCR USDA USMC USPS USSR
    YMCA"""
)
DOMAINS = words("com org net edu gov mil int io ai co uk us ca au de fr eu info biz dev app tv")
FILE_TYPES = words(
    "txt pdf doc docx xls xlsx csv json yaml xml html jpg jpeg png gif wav mp3 mp4 zip exe py js"
)
