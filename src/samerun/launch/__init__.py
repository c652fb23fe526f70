"""Start, watch, park and kill process trees and ranks."""
