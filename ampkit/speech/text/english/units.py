"""The names of units and currencies."""

from dataclasses import dataclass

from ampkit.speech.text.english.tables import table, words

# The word that takes the plural is marked with a star, unless it is the last.
UNITS = table(
    """nm: nanometer, µm μm: micrometer, mm: millimeter, cm: centimeter, m: meter,
    km kms Km KM: kilometer, in: inch, ft: foot, yd yds: yard, mi: mile, ha: hectare,
    sqft: square foot, sqm: square meter, floz: fluid ounce, µg μg mcg: microgram, mg: milligram,
    g gm: gram, kg kgs Kg KG: kilogram, oz: ounce, lb lbs: pound, st: stone, ml mL: milliliter,
    cl: centiliter, dl dL: deciliter, l L: liter, µl µL μl μL: microliter, tsp tsps Tsp: teaspoon,
    tbsp tbsps tbs Tbsp Tbs T: tablespoon, pt pts: point, qt: quart, gal: gallon, doz: dozen,
    pcs: piece, t: ton, pkg: package, ns: nanosecond, µs μs: microsecond, ms: millisecond,
    s sec secs: second, min mins: minute, h hr hrs: hour, wk wks: week, mo mos: month, yr yrs: year,
    yo y/o: year* old, mph MPH: mile* per hour, kph kmh: kilometer* per hour, kn kt kts: knot,
    mpg MPG: mile* per gallon, rpm RPM: revolution* per minute, bpm BPM: beat* per minute,
    fps FPS: frame* per second, wpm: word* per minute, dpi DPI: dot* per inch, px: pixel,
    MP: megapixel, ppm: part* per million, ppb: part* per billion, pc pct: percent,
    KB kB kb: kilobyte, MB mb: megabyte, GB gb: gigabyte, TB tb: terabyte, PB: petabyte,
    KiB: kibibyte, MiB: mebibyte, GiB: gibibyte, TiB: tebibyte, Mb Mbit: megabit, Gb Gbit: gigabit,
    kbps Kbps: kilobit* per second, Mbps mbps: megabit* per second, Gbps: gigabit* per second,
    Hz hz: hertz, kHz khz KHz: kilohertz, MHz mhz: megahertz, GHz ghz: gigahertz, dB db: decibel,
    mW: milliwatt, W: watt, kW kw: kilowatt, MW: megawatt, GW: gigawatt, Wh: watt hour,
    kWh kwh: kilowatt hour, MWh: megawatt hour, GWh: gigawatt hour, TWh: terawatt hour,
    hp bhp: horsepower, mV: millivolt, V: volt, kV: kilovolt, mA: milliamp, A: amp, Ah: amp hour,
    mAh: milliamp hour, Ω: ohm, kΩ: kilohm, µF μF: microfarad, J: joule, kJ: kilojoule,
    MJ: megajoule, cal: calorie, kcal: kilocalorie, eV: electron volt, N: newton, kN: kilonewton,
    Nm: newton meter, Pa: pascal, hPa: hectopascal, kPa: kilopascal, MPa: megapascal,
    mbar: millibar, atm: atmosphere, psi: pound* per square inch, mmHg: millimeter* of mercury,
    mol: mole, mmol: millimole, IU: international unit, ly: light year, cc: cubic centimeter,
    c: cup, d: day, bp bps: basis point, ° º deg: degree, °C ºC ℃ °c: degree* Celsius,
    °F ºF ℉ °f: degree* Fahrenheit, °N: degree* north, °S: degree* south, °E: degree* east,
    °W: degree* west, ¢: cent"""
)
MODIFIERS = table("sq: square, cu: cubic, fl: fluid")
POWERS = table("2 ² ^2: square, 3 ³ ^3: cubic")
LENGTHS = words("nm mm cm m km in ft yd mi")
# These are units even with no number before them.
UNMISTAKABLE = words(
    "km cm kg mg ml mL oz lb ft kWh kHz MHz GHz Hz kcal Mbps rpm bpm mpg ppm sqft sqm"
)
# An ingredient follows these, and it may have a capital: 1 tsp. Dijon mustard.
KITCHEN_UNITS = words("teaspoon tablespoon ounce pint quart package")
# What a price or a rate may be counted by, other than a unit.
PERIODS = words("second minute hour day night week month year person head share unit item barrel")

_IRREGULAR_PLURALS = table("foot: feet, inch: inches, penny: pence, paisa: paise")
_UNCHANGING = words(
    """hertz kilohertz megahertz gigahertz horsepower percent stone dozen yen yuan won baht rand
    bitcoin"""
)


def name(unit: str, *, plural: bool) -> str:
    """Return the singular or the plural of a reading in `UNITS`, or of a currency."""
    head, _, tail = unit.partition("*")
    if plural and head not in _UNCHANGING:
        noun = head.split()[-1]
        head = head.removesuffix(noun) + _IRREGULAR_PLURALS.get(noun, f"{noun}s")
    return head + tail


@dataclass(frozen=True)
class Currency:
    """A currency's name, and the name of its hundredth part if that is in use."""

    unit: str
    cent: str = ""


_CURRENCIES = table(
    """$: dollar/cent, US$ $US USD: U S dollar/cent, C$ CA$ $C CAD: Canadian dollar/cent,
    A$ AU$ $A $AUD AUD: Australian dollar/cent, NZ$ $NZ NZD: New Zealand dollar/cent,
    HK$ HKD: Hong Kong dollar/cent, S$ SGD: Singapore dollar/cent, £ GBP: pound/penny,
    € EUR: euro/cent, ¥ JPY: yen, CNY RMB: yuan, ₩ KRW: won, ₹ INR Rs Rs.: rupee/paisa,
    ₽ RUB: ruble, CHF: Swiss franc, ₱ MXN: peso, ₺: lira, ₪: shekel, ฿ THB: baht, ZAR: rand,
    ₿ BTC: bitcoin"""
)
CURRENCIES = {sign: Currency(*names.split("/")) for sign, names in _CURRENCIES.items()}
SCALES = table(
    """k thousand: thousand, m mn mm mln million: million, b bn bln billion: billion,
    t tn trn trillion: trillion, lakh: lakh, crore: crore"""
)

# "Half a" goes before these.
MEASURES = frozenset(unit for unit in UNITS.values() if unit.isalpha()) | words(
    "pint stick can acre ton tonne metre litre kilometre lemon lime onion"
)
_COUNTED = MEASURES | {currency.unit.split()[-1] for currency in CURRENCIES.values()}
# A number before one of these is an amount, whatever else surrounds it.
AMOUNT_WORDS = (
    frozenset(name(unit, plural=True) for unit in _COUNTED) - {"won"}
    | frozenset(SCALES.values())
    | frozenset(MODIFIERS.values())
    | words("% times")
)
